//! Protobuf with small buffers. Each open stream keeps two, and a curator has a stream for each node.

use std::marker::PhantomData;

use prost::Message;
use tonic::codec::BufferSettings;
use tonic_prost::ProstCodec;

/// A buffer grows to fit a larger message.
const FIRST_BYTES: usize = 512;
/// Small messages that are ready together are sent together, up to this much.
const BATCH_BYTES: usize = 32 << 10;

pub(crate) struct Codec<Out, In>(PhantomData<(Out, In)>);

impl<Out, In> Default for Codec<Out, In> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Out, In> tonic::codec::Codec for Codec<Out, In>
where
    Out: Message + Send + 'static,
    In: Message + Default + Send + 'static,
{
    type Encode = Out;
    type Decode = In;
    type Encoder = tonic_prost::ProstEncoder<Out>;
    type Decoder = tonic_prost::ProstDecoder<In>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<Out, In>::raw_encoder(BufferSettings::new(FIRST_BYTES, BATCH_BYTES))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<Out, In>::raw_decoder(BufferSettings::new(FIRST_BYTES, BATCH_BYTES))
    }
}
