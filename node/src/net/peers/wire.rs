//! The peer protocol's handshake and its two messages.

use std::time::Duration;

use anyhow::{Context as _, ensure};
use hearth_model::Address;
use hearth_pki::PublicKey;
use hearth_pki::tls::{Credential, peer_client_config, proven_key};
use hearth_proto::v1::{PeerHello, PeerReply};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use zeroize::Zeroizing;

/// For the handshake and both messages.
pub(super) const DEADLINE: Duration = Duration::from_secs(4);
const MAX_MESSAGE_BYTES: u32 = 64 << 10;

pub(crate) struct Answer {
    pub key: PublicKey,
    pub reply: PeerReply,
    pub stream: TlsStream<TcpStream>,
}

/// Says hello to whoever is at an address, once it has proved a join key that `is_expected`.
pub(crate) async fn call(
    address: &Address,
    credential: &Credential,
    is_expected: impl Fn(&PublicKey) -> bool,
    hello: &PeerHello,
) -> anyhow::Result<Answer> {
    let exchange = async {
        let tcp = TcpStream::connect((address.host(), address.port())).await?;
        tcp.set_nodelay(true)?;
        let name = tcp.peer_addr()?.ip().into();
        let mut stream =
            TlsConnector::from(peer_client_config(credential)).connect(name, tcp).await?;
        let key = proven_key(stream.get_ref().1)
            .filter(is_expected)
            .context("a different node is at that address")?;
        send(&mut stream, hello).await?;
        Ok(Answer { key, reply: receive(&mut stream).await?, stream })
    };
    tokio::time::timeout(DEADLINE, exchange).await.context("it does not answer")?
}

pub(super) async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Message,
) -> anyhow::Result<()> {
    let mut frame = Zeroizing::new(u32::try_from(message.encoded_len())?.to_be_bytes().to_vec());
    message.encode(&mut *frame)?;
    stream.write_all(&frame).await?;
    Ok(stream.flush().await?)
}

pub(super) async fn receive<T: Message + Default>(
    stream: &mut (impl AsyncRead + Unpin),
) -> anyhow::Result<T> {
    let length = stream.read_u32().await?;
    ensure!(length <= MAX_MESSAGE_BYTES, "its message is too long");
    let mut body = Zeroizing::new(vec![0; length as usize]);
    stream.read_exact(&mut body).await?;
    Ok(T::decode(body.as_slice())?)
}
