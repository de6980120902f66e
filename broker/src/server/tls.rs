//! The broker's certificates. A reload affects only new connections.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use keelmq_protocol::Refusal;
use keelmq_tls::{
    Certificate, Tls, explain, provider, read_chain, read_key, read_roots, unusable, unusable_pair,
};
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ResolvesServerCertUsingSni, ServerSessionMemoryCache, WebPkiClientVerifier};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Mutex;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::engine::PortSettings;
use crate::status::{CertificateStatus, TlsStatus};

const RESUMABLE_SESSIONS: usize = 10_000;
/// For an empty SSLKEYR or CERTLABL.
const DEFAULT_NAME: &str = "tls";

#[derive(Clone)]
pub struct Keys {
    /// For the connections that the broker accepts.
    server: Arc<ServerConfig>,
    /// For the connections that its channels make.
    pub client: Tls,
    files: Arc<[CertificateFile]>,
}

/// What the status says of one file of certificates.
struct CertificateFile {
    path: PathBuf,
    holds_authorities: bool,
    /// The subject and the expiry of the certificate that expires first.
    subject: String,
    expires_at: SystemTime,
    /// Why clients will refuse it, and the remedy.
    fault: Option<(&'static str, &'static str)>,
}

impl CertificateFile {
    fn of(path: &Path, certificates: &[CertificateDer], holds_authorities: bool) -> Option<Self> {
        let parsed: Vec<_> = certificates.iter().filter_map(Certificate::parse).collect();
        let first_to_expire = parsed.iter().min_by_key(|one| one.expires_at())?;
        Some(Self {
            path: path.to_owned(),
            holds_authorities,
            subject: first_to_expire.subject(),
            expires_at: first_to_expire.expires_at(),
            fault: parsed[0].fault_as_server().filter(|_| !holds_authorities),
        })
    }

    fn status(&self) -> CertificateStatus {
        CertificateStatus {
            file: self.path.display().to_string(),
            holds_authorities: self.holds_authorities,
            subject: self.subject.clone(),
            expires_in: match self.expires_at.duration_since(SystemTime::now()) {
                Ok(left) => left.as_secs_f64(),
                Err(past) => -past.duration().as_secs_f64(),
            },
            fault: self.fault.map(|(fault, _)| fault.to_owned()),
            remedy: self.fault.map(|(_, remedy)| remedy.to_owned()),
        }
    }
}

#[derive(Clone, PartialEq)]
struct KeyLocation {
    folder: PathBuf,
    label: String,
}

impl KeyLocation {
    fn file(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{}.{extension}", self.label))
    }

    /// A broker that has neither file does not use TLS, which is no fault.
    fn is_empty(&self) -> bool {
        let is_missing = |path: PathBuf| {
            path.symlink_metadata()
                .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        };
        is_missing(self.file("crt")) && is_missing(self.file("key"))
    }
}

pub struct KeyStore {
    data: PathBuf,
    loaded: Mutex<Option<(KeyLocation, Keys)>>,
}

impl KeyStore {
    pub fn new(data: &Path) -> Self {
        Self {
            data: data.to_owned(),
            loaded: Mutex::new(None),
        }
    }

    /// Runs the broker's side of a handshake. The error is for the log.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        settings: &PortSettings,
        stream: S,
    ) -> Result<TlsStream<S>, String> {
        let keys = self.keys(settings).await;
        match keys {
            Ok(keys) => {
                let accepted = TlsAcceptor::from(keys.server).accept(stream).await;
                accepted.map_err(|error| explain(&error))
            }
            Err(why) => {
                // This ends with an alert. A bare close would look as if no broker were here.
                _ = TlsAcceptor::from(without_certificate())
                    .accept(stream)
                    .await;
                Err(why.text)
            }
        }
    }

    /// Describes the certificates in use. It also checks the files as they are now, because the
    /// next start will read those.
    pub async fn status(&self, settings: &PortSettings) -> TlsStatus {
        let location = self.location(settings);
        let in_use = match &*self.loaded.lock().await {
            Some((known, keys)) if *known == location => Some(keys.clone()),
            _ => None,
        };
        let allowed = settings.tls_is_allowed.clone();
        let in_use = in_use.filter(|_| allowed.is_ok());
        let is_in_use = in_use.is_some();
        let reading = tokio::task::spawn_blocking(move || {
            (is_in_use || !location.is_empty()).then(|| allowed.and_then(|()| read(&location)))
        });
        let Ok(Some(on_disk)) = reading.await else {
            return TlsStatus::default();
        };
        let fault = on_disk.as_ref().err().map(|why| why.text.clone());
        let certificates = match in_use.or(on_disk.ok()) {
            Some(keys) => keys.files.iter().map(CertificateFile::status).collect(),
            None => Vec::new(),
        };
        TlsStatus {
            fault,
            certificates,
        }
    }

    /// The files are read at start or at their first use, and again once SSLKEYR or CERTLABL changes.
    pub async fn keys(&self, settings: &PortSettings) -> Result<Keys, Refusal> {
        settings.tls_is_allowed.clone()?;
        let location = self.location(settings);
        let mut loaded = self.loaded.lock().await;
        if let Some((known, keys)) = &*loaded
            && *known == location
        {
            return Ok(keys.clone());
        }
        let keys = read_off_thread(location.clone()).await?;
        *loaded = Some((location, keys.clone()));
        Ok(keys)
    }

    /// Reads the files again. The error means that older keys stay in use. If there are none, the
    /// cause is returned as a note.
    pub async fn refresh(&self, settings: &PortSettings) -> Result<Option<String>, Refusal> {
        let mut loaded = self.loaded.lock().await;
        let reading = async {
            settings.tls_is_allowed.clone()?;
            let location = self.location(settings);
            let keys = read_off_thread(location.clone()).await?;
            Ok::<_, Refusal>((location, keys))
        };
        match reading.await {
            Ok(new) => {
                *loaded = Some(new);
                Ok(None)
            }
            Err(why) if loaded.is_none() => Ok(Some(format!("TLS is not available. {}", why.text))),
            Err(why) => {
                let text = format!(
                    "The certificates that were read before stay in use. {}",
                    why.text
                );
                Err(Refusal::new(why.reason, text))
            }
        }
    }

    fn location(&self, settings: &PortSettings) -> KeyLocation {
        let or_default = |name: &str| if name.is_empty() { DEFAULT_NAME } else { name }.to_owned();
        KeyLocation {
            folder: self.data.join(or_default(&settings.key_folder)),
            label: or_default(&settings.certificate_label),
        }
    }
}

fn without_certificate() -> Arc<ServerConfig> {
    ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring has both TLS 1.2 and 1.3")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()))
        .into()
}

async fn read_off_thread(location: KeyLocation) -> Result<Keys, Refusal> {
    tokio::task::spawn_blocking(move || read(&location))
        .await
        .expect("reading does not panic")
}

/// Without `ca.crt` no caller's certificate is asked for, and the system's authorities vouch for other brokers.
fn read(location: &KeyLocation) -> Result<Keys, Refusal> {
    let chain = location.file("crt");
    let key = location.file("key");
    let ca = Some(location.folder.join("ca.crt")).filter(|ca| ca.exists());
    let certificates = read_chain(&chain)?;
    let mut files = Vec::from_iter(CertificateFile::of(&chain, &certificates, false));
    if let Some(ca) = &ca {
        files.extend(CertificateFile::of(ca, &read_chain(ca)?, true));
    }
    let mut server = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring has both TLS 1.2 and 1.3")
        .with_client_cert_verifier(client_verifier(ca.as_deref())?)
        .with_single_cert(certificates, read_key(&key)?)
        .map_err(|error| unusable_pair(&chain, &key, error))?;
    server.session_storage = ServerSessionMemoryCache::new(RESUMABLE_SESSIONS);
    Ok(Keys {
        server: server.into(),
        client: Tls::from_files(ca.as_deref(), Some((&chain, &key)))?,
        files: files.into(),
    })
}

/// A caller without a certificate passes here, because its channel's SSLCAUTH decides that later.
fn client_verifier(ca: Option<&Path>) -> Result<Arc<dyn ClientCertVerifier>, Refusal> {
    let Some(ca) = ca else {
        return Ok(WebPkiClientVerifier::no_client_auth());
    };
    WebPkiClientVerifier::builder_with_provider(read_roots(ca)?.into(), provider())
        .allow_unauthenticated()
        .build()
        .map_err(|error| unusable(ca, error))
}
