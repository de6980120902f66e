//! The real host: members reach each other over TCP, with mutual TLS by one certificate that they all share.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use keelmq_tls::{provider, read_chain, read_key, read_roots, unusable};
use rustls::pki_types::ServerName;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, ServerConfig};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Host, Member, Stream};

/// The certificate's name. It proves membership, and no host's identity.
const NAME: &str = "member.keelmq.invalid";
/// Callers that have not shown the key get this long, and this many at once. Further ones wait in the kernel.
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(2);
const MAX_HANDSHAKES: usize = 16;
/// Accepting fails when the process is out of files, and trying again at once would fail too.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// The certificate and the private key that all members of a group have.
#[derive(Clone)]
pub struct GroupKey {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

impl GroupKey {
    /// The text of a new key file. The certificate does not expire, so no clock can lock a member out.
    pub fn generate() -> Result<String, String> {
        let made = rcgen::generate_simple_self_signed([NAME.to_owned()])
            .map_err(|error| error.to_string())?;
        Ok(made.cert.pem() + &made.signing_key.serialize_pem())
    }

    /// The error names the file and the remedy.
    pub fn read(path: &Path) -> Result<Self, String> {
        let chain = read_chain(path).map_err(|why| why.text)?;
        let key = read_key(path).map_err(|why| why.text)?;
        let roots = Arc::new(read_roots(path).map_err(|why| why.text)?);
        let build = || -> Result<Self, Box<dyn std::error::Error>> {
            let versions = &[&rustls::version::TLS13];
            let verifier =
                WebPkiClientVerifier::builder_with_provider(Arc::clone(&roots), provider())
                    .build()?;
            let mut server = ServerConfig::builder_with_provider(provider())
                .with_protocol_versions(versions)?
                .with_client_cert_verifier(verifier)
                .with_single_cert(chain.clone(), key.clone_key())?;
            server.send_tls13_tickets = 0;
            let client = ClientConfig::builder_with_provider(provider())
                .with_protocol_versions(versions)?
                .with_root_certificates(roots)
                .with_client_auth_cert(chain, key)?;
            Ok(Self {
                connector: Arc::new(client).into(),
                acceptor: Arc::new(server).into(),
            })
        };
        build().map_err(|error| unusable(path, error).text)
    }
}

/// A machine with a real network, real threads and a real clock.
pub struct TcpHost {
    key: GroupKey,
    /// Each member's host and port, by name.
    addresses: BTreeMap<String, (String, u16)>,
}

impl TcpHost {
    /// `addresses` has each member's host and port, by name.
    pub fn new(key: GroupKey, addresses: BTreeMap<String, (String, u16)>) -> Self {
        Self { key, addresses }
    }

    /// Serves the members that call.
    pub async fn accept(&self, listener: TcpListener, member: &Arc<Member>) -> Infallible {
        let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        loop {
            let permit = Arc::clone(&handshakes).acquire_owned().await;
            let Ok((stream, from)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            // A connection that cannot take the option is already broken, and its first read says so.
            _ = stream.set_nodelay(true);
            let securing =
                tokio::time::timeout(HANDSHAKE_DEADLINE, self.key.acceptor.accept(stream));
            let member = Arc::clone(member);
            tokio::spawn(async move {
                let secured = securing.await;
                drop(permit);
                match secured {
                    Ok(Ok(stream)) => member.serve(Box::new(stream)).await,
                    // A member with another key calls many times a second, and reports the cause itself.
                    Ok(Err(error)) => tracing::debug!("Refused {from} as a member: {error}"),
                    Err(_) => {}
                }
            });
        }
    }
}

impl Host for TcpHost {
    fn dial<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let (host, port) = self.addresses.get(name).ok_or(io::ErrorKind::NotFound)?;
            let stream = TcpStream::connect((host.as_str(), *port)).await?;
            stream.set_nodelay(true)?;
            let server = ServerName::try_from(NAME).map_err(io::Error::other)?;
            match self.key.connector.connect(server, stream).await {
                Ok(stream) => Ok(Box::new(stream) as _),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    Err(io::Error::other(format!(
                        "what listens at {host}:{port} does not have this `group-key`. Give every member the same file"
                    )))
                }
                Err(error) => Err(error),
            }
        })
    }

    fn run(&self, job: Box<dyn FnOnce() + Send>) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if let Err(error) = tokio::task::spawn_blocking(job).await
                && let Ok(panic) = error.try_into_panic()
            {
                std::panic::resume_unwind(panic);
            }
        })
    }

    fn wall_time(&self) -> u64 {
        let since = SystemTime::UNIX_EPOCH.elapsed();
        since.map_or(0, |since| since.as_micros() as u64)
    }
}
