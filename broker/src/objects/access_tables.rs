//! The attribute tables of who gets in, and of what they may do.

use super::Type::{Address, Choice, Cipher, DistinguishedName, Hash, List, Name, Number, Text};
use super::tables::{DESCR, MANY, YES_NO, row};
use super::{Attribute, Role, Type};

const CHECK: Type = Choice(&["NONE", "OPTIONAL", "REQUIRED", "REQDADM"]);
const USER_NAME: Type = Text(keelmq_protocol::limits::MAX_USER);

#[rustfmt::skip]
pub const OF_QMGR: &[Attribute] = &[
    row("CHLAUTH", Choice(&["ENABLED", "DISABLED"]), "ENABLED", "DISABLED ignores the channel rules, and admits any host without a certificate."),
    row("CONNAUTH", Name, "SYSTEM.DEFAULT.AUTHINFO.IDPWOS", "The AUTHINFO that says how passwords are checked. Blank checks none."),
    row("AUTHRECS", Choice(&["OPEN", "ENFORCED"]), "OPEN", "OPEN lets whoever is admitted use every topic, and every queue but SYSTEM.*. SET AUTHREC makes it ENFORCED."),
    row("SSLKEYR", Text(1024), "", "The folder with ca.crt, and the broker's own certificate and key. Blank is tls in the data folder."),
    row("CERTLABL", Text(64), "", "The certificate is this name with .crt, and its key with .key. Blank is tls."),
    row("MAXCONNS", Number(1, MANY), "10000", "The most connections. Past it, 2025. An administrator on the socket is exempt."),
    row("MAXCONNIP", Number(1, MANY), "1000", "The most connections from one address, other than 127.0.0.1 and ::1."),
];

#[rustfmt::skip]
pub const OF_CHANNELS: &[Attribute] = &[
    row("MCAUSER", USER_NAME, "", "The user whose rights apply to what comes in. A rule or an adopted password user comes first."),
    row("SSLCIPH", Cipher, "", "Any name makes TLS mandatory. A name from TLS 1.3 needs that version, and the others 1.2 or later. The ends agree on the suite."),
    row("SSLCAUTH", Choice(&["REQUIRED", "OPTIONAL"]), "REQUIRED", "With SSLCIPH, whether a caller needs a certificate."),
    row("SSLPEER", DistinguishedName, "", "The subject that the other end's certificate must have."),
];

#[rustfmt::skip]
pub const AUTHINFO: &[Attribute] = &[
    DESCR,
    row("AUTHTYPE", Choice(&["IDPWOS", "IDPWLDAP", "CRLLDAP", "OCSP"]), "IDPWOS", "IDPWOS checks the passwords of `keelmq user`. With another type as CONNAUTH, no client is admitted but an administrator on the socket.").role(Role::Unbuilt),
    row("CHCKCLNT", CHECK, "REQDADM", "Whether a client on TCP needs a password: never, not unless it gives one, always, or as an administrator."),
    row("CHCKLOCL", CHECK, "OPTIONAL", "The same on the socket, where root and the broker's user never need one."),
    row("ADOPTCTX", YES_NO, "YES", "Whether the password's user comes before the channel's MCAUSER."),
    row("FAILDLAY", Number(0, 60), "1", "The seconds before a wrong password is answered."),
];

#[rustfmt::skip]
pub const USER: &[Attribute] = &[
    DESCR,
    row("GROUPS", List(&USER_NAME), "", "Its groups, besides those of an operating system user of its name. Members of mqm administer."),
    row("PWDHASH", Hash, "", "Its password's argon2 hash, which `keelmq user` sets. It is never shown."),
];

#[rustfmt::skip]
pub const CHLAUTH: &[Attribute] = &[
    DESCR,
    row("TYPE", Choice(&["ADDRESSMAP", "BLOCKADDR", "BLOCKUSER", "QMGRMAP", "SSLPEERMAP", "USERMAP"]), "ADDRESSMAP", "What it matches by."),
    row("ADDRESS", Address, "", "The caller's address."),
    row("CLNTUSER", USER_NAME, "", "For USERMAP: the user whose password was checked."),
    row("QMNAME", Text(48), "", "For QMGRMAP: the name that the other broker gives. It may have *."),
    row("SSLPEER", DistinguishedName, "", "For SSLPEERMAP: the certificate's subject."),
    row("SSLCERTI", DistinguishedName, "", "For SSLPEERMAP: its issuer."),
    row("USERSRC", Choice(&["MAP", "CHANNEL", "NOACCESS"]), "MAP", "The caller becomes MCAUSER, stays who it is, or is refused."),
    row("MCAUSER", USER_NAME, "", "For USERSRC(MAP)."),
    row("CHCKCLNT", Choice(&["ASQMGR", "REQUIRED", "REQDADM"]), "ASQMGR", "It can ask for a password where the queue manager does not."),
    row("ADDRLIST", List(&Address), "", "For BLOCKADDR."),
    row("USERLIST", List(&USER_NAME), "", "For BLOCKUSER. *MQADMIN stands for all administrators."),
    row("WARN", YES_NO, "NO", "YES only logs what it would refuse."),
    Attribute::shown("CHLAUTH", Text(48), "The channels that it applies to."),
];

/// The words that AUTHADD and AUTHRMV take. ALL, ALLADM and ALLMQI each stand for several rights.
pub const RIGHTS: [&str; 26] = [
    "ALTUSR", "BROWSE", "CHG", "CLR", "CONNECT", "CRT", "CTRL", "CTRLX", "DLT", "DSP", "GET",
    "INQ", "PASSALL", "PASSID", "PUB", "PUT", "RESUME", "SET", "SETALL", "SETID", "SUB", "SYSTEM",
    "ALL", "ALLADM", "ALLMQI", "NONE",
];

#[rustfmt::skip]
pub const AUTHREC: &[Attribute] = &[
    row("PROFILE", Text(256), "", "An object's name, or a pattern with ?, * or **."),
    row("OBJTYPE", Choice(&["QUEUE", "TOPIC", "QMGR", "RQMNAME", "CHANNEL", "CLNTCONN", "LISTENER", "PROCESS", "NAMELIST", "SERVICE", "AUTHINFO", "COMMINFO"]), "QUEUE", "The type of those objects."),
    row("PRINCIPAL", List(&USER_NAME), "", "The users that it is for."),
    row("GROUP", List(&USER_NAME), "", "The groups that it is for."),
    row("AUTHADD", List(&Choice(&RIGHTS)), "", "The rights to add. See [Security](../guides/security.md#rights)."),
    row("AUTHRMV", List(&Choice(&RIGHTS)), "", "The rights to remove, before those are added."),
    Attribute::shown("ENTITY", USER_NAME, "The user or the group."),
    Attribute::shown("ENTTYPE", Text(9), "PRINCIPAL or GROUP."),
    Attribute::shown("AUTHLIST", Text(256), "Its rights."),
];

#[rustfmt::skip]
pub const CONN: &[Attribute] = &[
    Attribute::shown("APPLTAG", Text(1024), "The name that the program gave."),
    Attribute::shown("USERID", USER_NAME, "Whose rights it has."),
    Attribute::shown("CHANNEL", Name, "Its SVRCONN."),
    Attribute::shown("CONNAME", Text(264), "Its address. Blank is the socket."),
    Attribute::shown("SECPROT", Choice(&["NONE", "TLSV12", "TLSV13"]), "Its TLS version."),
    Attribute::shown("SSLPEER", Text(4096), "Its certificate's subject."),
    Attribute::shown("SSLRESUMED", YES_NO, "Whether it resumed an earlier TLS session."),
    Attribute::shown("UOWSTATE", Choice(&["NONE", "ACTIVE"]), "Whether it has a unit of work open."),
    Attribute::shown("PID", Number(0, MANY), "Its process, if it came through the socket. Otherwise it is 0."),
    Attribute::shown("APPLTYPE", Text(8), "Always USER."),
    Attribute::shown("CLIENTID", Text(256), "The container id of an AMQP client."),
    Attribute::shown("OBJNAME", Text(1 << 20), "What it has open. In the row of a handle, it is the local queue that the name resolves to."),
];

#[rustfmt::skip]
pub const HANDLE: &[Attribute] = &[
    Attribute::shown("CONN", Text(16), "Its connection, which STOP CONN ends."),
    Attribute::shown("OPENNAME", Text(1 << 20), "The name that the program opened, which may be an alias or a remote queue."),
    Attribute::shown("OBJTYPE", Choice(&["QUEUE", "TOPIC"]), "What it has open."),
    Attribute::shown("TOPICSTR", Text(1 << 20), "The topic that it publishes on, or its subscription's filter."),
    Attribute::shown("SUBNAME", Text(256), "Its subscription."),
    Attribute::shown("INPUT", Choice(&["SHARED", "EXCL", "NO"]), "Whether it has asked for a message, and whether others may too."),
    Attribute::shown("OUTPUT", YES_NO, "Whether it is a producer, or has put."),
    Attribute::shown("BROWSE", YES_NO, "Whether it has browsed."),
    Attribute::shown("HSTATE", Choice(&["ACTIVE", "INACTIVE"]), "ACTIVE while it has a consumer, or a get that waits."),
    Attribute::shown("OPENOPTS", List(&Text(32)), "INPUT, OUTPUT and BROWSE as IBM's open options."),
];

/// IBM's names for ciphers, the retired ones too, since old scripts have them.
pub const CIPHERS: &str = "ANY ANY_TLS12 ANY_TLS12_OR_HIGHER ANY_TLS13 ANY_TLS13_OR_HIGHER TLS_AES_128_GCM_SHA256 TLS_AES_256_GCM_SHA384 \
    TLS_CHACHA20_POLY1305_SHA256 TLS_AES_128_CCM_SHA256 TLS_AES_128_CCM_8_SHA256 ECDHE_ECDSA_AES_128_CBC_SHA256 ECDHE_ECDSA_AES_256_CBC_SHA384 \
    ECDHE_ECDSA_AES_128_GCM_SHA256 ECDHE_ECDSA_AES_256_GCM_SHA384 ECDHE_RSA_AES_128_CBC_SHA256 ECDHE_RSA_AES_256_CBC_SHA384 ECDHE_RSA_AES_128_GCM_SHA256 \
    ECDHE_RSA_AES_256_GCM_SHA384 TLS_RSA_WITH_AES_128_CBC_SHA TLS_RSA_WITH_AES_256_CBC_SHA TLS_RSA_WITH_AES_128_CBC_SHA256 TLS_RSA_WITH_AES_256_CBC_SHA256 \
    TLS_RSA_WITH_AES_128_GCM_SHA256 TLS_RSA_WITH_AES_256_GCM_SHA384 TLS_RSA_WITH_3DES_EDE_CBC_SHA TLS_RSA_WITH_RC4_128_SHA256 TLS_RSA_WITH_NULL_SHA256 \
    TRIPLE_DES_SHA_US RC4_SHA_US RC4_MD5_US NULL_MD5 NULL_SHA";
