//! Short forms of [`Session::call`](crate::session::Session::call).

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
            crate::session::pages(curator.$service().$method(Clone::clone(&request)).await?).await
        };
        let pages = $session.call(stringify!($request).trim_end_matches("Request"), call).await;
        pages.map(|pages| pages.into_iter().flat_map(|page| page.$items).collect::<Vec<_>>())
    }};
}
