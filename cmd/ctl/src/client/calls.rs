//! Short forms for a call that is repeated until a curator answers. They work on a
//! [`Session`](super::Session) and on [`Curators`](super::dial::Curators).

use tonic::{Response, Status, Streaming};

/// `call!(session, tokens.revoke_token, RevokeTokenRequest { id })` makes a call, and gives its reply.
macro_rules! call {
    ($session:expr, $service:ident.$method:ident, $request:ident $fields:tt) => {{
        let request = hearth_proto::v1::$request $fields;
        let call = async |curator: hearth_client::Connection| curator.$service().$method(Clone::clone(&request)).await;
        $session.call(stringify!($request).trim_end_matches("Request"), call).await
    }};
}

/// Likewise for a listing, and gives the items in the field `$items` of all its pages.
macro_rules! list {
    ($session:expr, $service:ident.$method:ident, $request:ident $fields:tt, $items:ident) => {{
        let request = hearth_proto::v1::$request $fields;
        let call = async |curator: hearth_client::Connection| {
            crate::client::pages(curator.$service().$method(Clone::clone(&request)).await?).await
        };
        let pages = $session.call(stringify!($request).trim_end_matches("Request"), call).await;
        pages.map(|pages| pages.into_iter().flat_map(|page| page.$items).collect::<Vec<_>>())
    }};
}

/// All the messages of a stream that ends, so that a listing that breaks off is repeated whole.
pub async fn pages<T>(reply: Response<Streaming<T>>) -> Result<Response<Vec<T>>, Status> {
    let (mut stream, mut pages) = (reply.into_inner(), Vec::new());
    while let Some(page) = stream.message().await? {
        pages.push(page);
    }
    Ok(Response::new(pages))
}
