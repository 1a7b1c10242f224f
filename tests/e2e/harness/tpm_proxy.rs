//! A proxy before a machine's swtpm, by which the TPM misbehaves.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use hearth_launcher::TPM_PORT;

use super::Host;

const PORT: u16 = TPM_PORT + 10;

pub const CREATE_PRIMARY: u32 = 0x131;
pub const GET_CAPABILITY: u32 = 0x17a;

/// A command to a TPM.
pub struct TpmCommand(Vec<u8>);

impl TpmCommand {
    pub fn code(&self) -> u32 {
        self.number(6)
    }

    pub fn number(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.0[at..at + 4].try_into().unwrap())
    }

    /// Whether it is `TPM2_CreatePrimary` for an ECC key. The template follows the handle, the session and the secret.
    pub fn makes_ecc_key(&self) -> bool {
        self.code() == CREATE_PRIMARY && {
            let secret = 18 + self.number(14) as usize;
            self.number(secret + 2 + (self.number(secret) >> 16) as usize) & 0xffff == 0x23
        }
    }
}

/// A TPM's reply with no session.
pub fn tpm_reply(code: u32, body: &[u8]) -> Vec<u8> {
    [&[0x80, 1][..], &(10 + body.len() as u32).to_be_bytes(), &code.to_be_bytes(), body].concat()
}

impl Host {
    /// Returns the value for `--tpm`. Where `reply` gives one, the TPM does not see the command.
    pub fn proxy_tpm(
        &self,
        reply: impl Fn(&TpmCommand) -> Option<Vec<u8>> + Send + Sync + 'static,
    ) -> String {
        let (ip, reply) = (self.address().ip(), Arc::new(reply));
        let [commands, control] =
            [PORT, PORT + 1].map(|port| TcpListener::bind((ip, port)).unwrap());
        let serve = move |mut client: TcpStream| -> io::Result<()> {
            loop {
                let command = TpmCommand(read_message(&mut client)?);
                let answer = reply(&command).map(Ok).unwrap_or_else(|| {
                    let mut tpm = TcpStream::connect((ip, TPM_PORT))?;
                    tpm.write_all(&command.0).and_then(|()| read_message(&mut tpm))
                });
                client.write_all(&answer?)?;
            }
        };
        thread::spawn(move || commands.incoming().flatten().for_each(|client| drop(serve(client))));
        // The one command that a client sends there sets the locality, and is answered with four zeros.
        let acknowledge = |mut client: TcpStream| {
            client.read_exact(&mut [0; 5]).and_then(|()| client.write_all(&[0; 4]))
        };
        thread::spawn(move || {
            control.incoming().flatten().for_each(|client| drop(acknowledge(client)))
        });
        format!("swtpm:host={ip},port={PORT}")
    }
}

fn read_message(from: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; 10];
    from.read_exact(&mut message)?;
    message.resize(u32::from_be_bytes(message[2..6].try_into().unwrap()) as usize, 0);
    from.read_exact(&mut message[10..]).map(|()| message)
}
