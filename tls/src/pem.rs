//! Loads certificates and keys from PEM files. Every error names the file and the remedy.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use keelmq_protocol::{Reason, Refusal, decode_text};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{Error, RootCertStore};

use crate::advice::USE_SUPPORTED_KEY;
use crate::certificate::Certificate;

/// A bundle of all public authorities has about 200 KB. A longer file counts as cut short.
const MAX_FILE: u64 = 16 << 20;
/// The marks of an encrypted key, in PKCS #8 and in OpenSSL's older format.
const ENCRYPTED: [&str; 2] = ["BEGIN ENCRYPTED PRIVATE KEY", "Proc-Type: 4,ENCRYPTED"];

fn refusal(text: String) -> Refusal {
    Refusal::new(Reason::KEY_REPOSITORY_ERROR, text)
}

/// The refusal for a PEM file that cannot be parsed.
pub fn unusable(path: &Path, why: impl std::fmt::Display) -> Refusal {
    refusal(format!(
        "{} cannot be used: {why}. It must be a whole PEM file, with its BEGIN and END lines. Copy it again, or convert it to PEM.",
        path.display()
    ))
}

fn garbled(path: &Path, error: pem::Error) -> Refusal {
    match error {
        pem::Error::MissingSectionEnd { .. } => unusable(path, "it is cut short"),
        // The library's text would quote a line of the file, which may be part of a key.
        _ => unusable(path, "it is garbled"),
    }
}

/// The refusal for a certificate and a key that rustls does not accept together.
pub fn unusable_pair(chain: &Path, key: &Path, why: Error) -> Refusal {
    let certificates = read_chain(chain).unwrap_or_default();
    let Some(certificate) = certificates.first().and_then(Certificate::parse) else {
        return unusable(chain, "its first certificate is garbled");
    };
    let chain = chain.display();
    let key = key.display();
    if let Some(fault) = certificate.fault_in_loading() {
        return refusal(format!("The certificate in {chain} {fault}"));
    }
    refusal(match why {
        Error::InconsistentKeys(_) => format!(
            "The key in {key} does not belong to the first certificate in {chain}, which is for {}. Install the key that the certificate was made for, and put that certificate before its authorities.",
            certificate.subject()
        ),
        Error::InvalidCertificate(_) => {
            format!("The certificate in {chain} cannot be used: {why}. Issue it again.")
        }
        _ => format!(
            "The key in {key} is garbled, or of a kind that is not supported. Check it with `openssl pkey -check -noout -in {key}`. {USE_SUPPORTED_KEY}"
        ),
    })
}

fn read_file(path: &Path) -> Result<Vec<u8>, Refusal> {
    let mut text = Vec::new();
    let read =
        File::open(path).and_then(|file| decode_text(file).take(MAX_FILE).read_to_end(&mut text));
    read.map(|_| text).map_err(|error| {
        refusal(format!(
            "{} cannot be read: {error}. Check the name, and that this program's user may read it.",
            path.display()
        ))
    })
}

/// Reads the certificates of a PEM file, which must hold at least one.
pub fn read_chain(path: &Path) -> Result<Vec<CertificateDer<'static>>, Refusal> {
    let bytes = read_file(path)?;
    let chain = CertificateDer::pem_slice_iter(&bytes)
        .collect::<Result<Vec<_>, _>>()
        .map_err(|error| encrypted(path, &bytes).unwrap_or_else(|| garbled(path, error)))?;
    if chain.is_empty() {
        Err(unusable(path, "it holds no certificate"))
    } else {
        Ok(chain)
    }
}

/// Reads the first private key of a PEM file.
pub fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, Refusal> {
    let bytes = read_file(path)?;
    PrivateKeyDer::from_pem_slice(&bytes).map_err(|error| {
        encrypted(path, &bytes).unwrap_or_else(|| match error {
            pem::Error::NoItemsFound => unusable(path, "it holds no private key"),
            error => garbled(path, error),
        })
    })
}

/// The refusal for a file that holds an encrypted key, if it does.
fn encrypted(path: &Path, bytes: &[u8]) -> Option<Refusal> {
    let text = String::from_utf8_lossy(bytes);
    let path = path.display();
    ENCRYPTED.iter().any(|mark| text.contains(mark)).then(|| {
        refusal(format!(
            "The key in {path} is encrypted, and keelmq takes no passphrase. Decrypt it with `openssl pkey -in {path} -out NEW.key`, and let only its user read the new file."
        ))
    })
}

/// Reads the certificate authorities to trust from a PEM file.
pub fn read_roots(path: &Path) -> Result<RootCertStore, Refusal> {
    let mut roots = RootCertStore::empty();
    for authority in read_chain(path)? {
        roots
            .add(authority)
            .map_err(|error| unusable(path, error))?;
    }
    Ok(roots)
}

/// The certificate authorities that the operating system trusts.
pub(crate) fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}
