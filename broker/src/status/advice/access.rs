//! Findings about what keeps callers out: the broker's certificates, and a kernel that does not name
//! local users. The broker also logs them at start.

use super::finding;
use crate::status::Severity::{Critical, Warning};
use crate::status::humanize::time;
use crate::status::{CertificateStatus, Finding, Status};

/// A certificate is reported from this many seconds before it expires.
const EXPIRY_NOTICE: f64 = 30.0 * 86_400.0;
const THEN_REFRESH: &str = "Then run REFRESH SECURITY TYPE(SSL).";

pub fn findings(status: &Status) -> Vec<Finding> {
    let Status { qmgr, tls, .. } = status;
    let mut all = Vec::new();
    if let Some(fault) = &status.loopback_fault {
        let text = format!(
            "The kernel does not say who owns a loopback connection: {fault}. So local clients and channels on TCP, and HTTP, need a password, a certificate or a rule."
        );
        let next_step = "Add AF_NETLINK to RestrictAddressFamilies= in the systemd unit, or load the kernel module tcp_diag, and restart the broker. The Unix socket works without them.";
        all.push(finding(
            Warning,
            "local_users_unknown",
            qmgr,
            text,
            next_step,
        ));
    }
    if let Some(fault) = &tls.fault {
        let (severity, text) = if tls.certificates.is_empty() {
            (
                Critical,
                "TLS is not available, so every connection that uses it fails.",
            )
        } else {
            (
                Warning,
                "TLS works with the files that were read earlier, and will fail after a restart.",
            )
        };
        let next_step = format!("{fault} {THEN_REFRESH}");
        all.push(finding(
            severity,
            "tls_unusable",
            qmgr,
            text.to_owned(),
            next_step,
        ));
    }
    all.extend(tls.certificates.iter().filter_map(refused));
    all.extend(tls.certificates.iter().filter_map(expiring));
    all
}

fn refused(certificate: &CertificateStatus) -> Option<Finding> {
    let file = &certificate.file;
    let text = format!(
        "keelmq's clients and channels refuse the certificate in {file}, because it {}.",
        certificate.fault.as_ref()?
    );
    let next_step = format!("{} {THEN_REFRESH}", certificate.remedy.as_ref()?);
    Some(finding(Warning, "certificate_unfit", file, text, next_step))
}

fn expiring(certificate: &CertificateStatus) -> Option<Finding> {
    let CertificateStatus {
        file,
        subject,
        expires_in,
        holds_authorities,
        ..
    } = certificate;
    if *expires_in > EXPIRY_NOTICE {
        return None;
    }
    let has_expired = *expires_in <= 0.0;
    let when = if has_expired {
        format!("expired {} ago", time(-expires_in))
    } else {
        format!("expires in {}", time(*expires_in))
    };
    // An expired authority may be one that no caller uses any longer.
    let severity = if has_expired && !holds_authorities {
        Critical
    } else {
        Warning
    };
    let text = format!("The certificate for {subject} in {file} {when}.");
    let next_step = format!("Replace it with a renewed one. {THEN_REFRESH}");
    Some(finding(
        severity,
        "certificate_expires",
        file,
        text,
        next_step,
    ))
}
