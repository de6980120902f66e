//! Makes the connections to other brokers.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{Reason, Refusal};
use tokio::net::TcpStream;

use crate::frontend::wire::{Socket, Wire};
use crate::server::descriptors::Reservation;
use crate::server::limits::Limits;
use crate::server::shared_engine::SharedEngine;
use crate::server::tls::KeyStore;

/// The time that each address of a CONNAME gets to connect, TLS included.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A TCP stream, with or without TLS.
pub trait Stream: Socket + Unpin {}

impl<S: Socket + Unpin> Stream for S {}

pub struct Dialled {
    pub wire: Wire<Box<dyn Stream>>,
    /// The address that answered, as CONNAME writes it.
    pub address: String,
    /// It must be kept until the socket is closed.
    pub reservation: Reservation,
}

pub struct Dialer {
    limits: Arc<Limits>,
    keys: Arc<KeyStore>,
}

impl Dialer {
    pub fn new(limits: Arc<Limits>, keys: Arc<KeyStore>) -> Self {
        Self { limits, keys }
    }

    /// Connects to the first address that answers. `tls` is the channel's SSLCIPH and SSLPEER.
    pub async fn connect(
        &self,
        engine: &SharedEngine,
        addresses: &[(String, u16)],
        tls: Option<&(String, String)>,
    ) -> Result<Dialled, Refusal> {
        let reservation = self.limits.descriptors.reserve(1)?;
        let mut failures = Vec::new();
        for (host, port) in addresses {
            let address = format!("{host}({port})");
            let connecting = async {
                let stream = TcpStream::connect((host.as_str(), *port)).await?;
                stream.set_nodelay(true)?;
                std::io::Result::Ok(self.secure(engine, host, stream, tls).await)
            };
            let connected = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await;
            match connected.unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into())) {
                Ok(secured) => {
                    return Ok(Dialled {
                        wire: Wire::new(secured.map_err(Refusal::sanitized)?),
                        address,
                        reservation,
                    });
                }
                Err(error) => failures.push(format!("{address}: {error}")),
            }
        }
        let text = format!(
            "No broker answers at {}. Check CONNAME, and that the other broker runs and listens there.",
            failures.join(", or at ")
        );
        Err(Refusal::new(Reason::HOST_NOT_AVAILABLE, text).sanitized())
    }

    async fn secure(
        &self,
        engine: &SharedEngine,
        host: &str,
        stream: TcpStream,
        tls: Option<&(String, String)>,
    ) -> Result<Box<dyn Stream>, Refusal> {
        let Some((cipher, peer)) = tls else {
            return Ok(Box::new(stream));
        };
        let keys = self.keys.keys(&engine.port_settings()).await?;
        let tls = keys.client.cipher(cipher).peer_name(peer)?;
        Ok(Box::new(keelmq_tls::connect(&tls, host, stream).await?))
    }
}
