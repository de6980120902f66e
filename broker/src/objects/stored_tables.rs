//! IBM MQ's attributes that keelmq stores and does not act on. Most are harmless here. The rest say what is not built.

use super::Type::{Choice, List, Name, Number, Secret, Text};
use super::tables::{DESCR, MANY, row};
use super::{Attribute, Role, StatusField};

const NO_CLUSTERS: &str = "There are no clusters, so other queue managers reach this only through channels that you define.";
const NO_EXITS: &str = "No exit is run, so the channel does not run either.";
const NO_CHECKED_TLS: &str =
    "There is no revocation list, FIPS mode or hardware key, so TLS is refused.";

const fn word(name: &'static str, default: &'static str) -> Attribute {
    row(name, Text(2999), default, "").role(Role::NoEffect)
}

const fn text(name: &'static str) -> Attribute {
    word(name, "")
}

const fn number(name: &'static str, default: &'static str) -> Attribute {
    row(name, Number(0, MANY), default, "").role(Role::NoEffect)
}

/// The first is the default.
const fn choice(name: &'static str, choices: &'static [&'static str]) -> Attribute {
    row(name, Choice(choices), choices[0], "").role(Role::NoEffect)
}

const fn list(name: &'static str) -> Attribute {
    row(name, List(&Text(999)), "", "").role(Role::NoEffect)
}

const fn secret(name: &'static str) -> Attribute {
    row(name, Secret, "", "").role(Role::NoEffect)
}

impl Attribute {
    const fn warns(self, help: &'static str) -> Self {
        Self {
            help,
            ..self.role(Role::Unbuilt)
        }
    }

    const fn blocks(self, help: &'static str) -> Self {
        Self {
            help,
            ..self.role(Role::Blocking)
        }
    }
}

#[rustfmt::skip]
pub const QMGR: &[Attribute] = &[
    choice("ACCTCONO", &["DISABLED", "ENABLED"]), number("ACCTINT", "1800"), choice("ACCTMQI", &["OFF", "ON", "NONE"]),
    choice("ACCTQ", &["OFF", "ON", "NONE"]), choice("ACTIVREC", &["MSG", "QUEUE", "DISABLED"]),
    choice("ACTVCONO", &["DISABLED", "ENABLED"]), choice("ACTVTRC", &["OFF", "ON", "NONE"]), choice("AMQPCAP", &["NO", "YES"]),
    choice("AUTHOREV", &["DISABLED", "ENABLED"]), choice("AUTHEV", &["DISABLED", "ENABLED"]), number("CCSID", "1208"),
    choice("CERTVPOL", &["ANY", "RFC5280", "NONE"]), choice("CHAD", &["DISABLED", "ENABLED"]),
    choice("CHADEV", &["DISABLED", "ENABLED"]), text("CLWLDATA"), number("CLWLLEN", "100"), number("CLWLMRUC", "999999999"),
    choice("CLWLUSEQ", &["LOCAL", "ANY"]), choice("CMDEV", &["DISABLED", "ENABLED", "NODISPLAY"]),
    choice("CONFIGEV", &["DISABLED", "ENABLED"]), text("CUSTOM"), choice("DEFCLXQ", &["SCTQ", "CHANNEL"]), word("IMGINTVL", "60"),
    word("IMGLOGLN", "OFF"), choice("IMGRCOVO", &["YES", "NO"]), choice("IMGRCOVQ", &["YES", "NO"]),
    choice("IMGSCHED", &["MANUAL", "AUTO"]), choice("INHIBTEV", &["DISABLED", "ENABLED"]), secret("INITKEY"),
    choice("IPADDRV", &["IPV4", "IPV6"]), secret("KEYRPWD"), choice("LOCALEV", &["DISABLED", "ENABLED"]),
    choice("LOGGEREV", &["DISABLED", "ENABLED"]), word("MARKINT", "5000"), word("MAXPROPL", "NOLIMIT"),
    choice("MONACLS", &["QMGR", "OFF", "LOW", "MEDIUM", "HIGH"]), choice("MONCHL", &["OFF", "NONE", "LOW", "MEDIUM", "HIGH"]),
    choice("MONQ", &["OFF", "NONE", "LOW", "MEDIUM", "HIGH"]), choice("OTELPCTL", &["MANUAL", "AUTO"]),
    choice("OTELTRAC", &["OFF", "ON", "NONE"]), choice("PSCLUS", &["ENABLED", "DISABLED"]),
    choice("PSMODE", &["ENABLED", "COMPAT", "DISABLED"]), choice("PSNPMSG", &["DISCARD", "KEEP"]),
    choice("PSNPRES", &["NORMAL", "SAFE", "DISCARD", "KEEP"]), number("PSRTYCNT", "5"), choice("PSSYNCPT", &["IFPER", "YES"]),
    choice("REMOTEEV", &["DISABLED", "ENABLED"]), choice("REVDNS", &["ENABLED", "DISABLED"]),
    choice("ROUTEREC", &["MSG", "QUEUE", "DISABLED"]), choice("SCHINIT", &["QMGR", "MANUAL"]),
    choice("SCMDSERV", &["QMGR", "MANUAL"]), choice("SSLEV", &["DISABLED", "ENABLED"]), number("SSLRKEYC", "0"),
    choice("STATACLS", &["QMGR", "OFF", "LOW", "MEDIUM", "HIGH"]), choice("STATCHL", &["OFF", "NONE", "LOW", "MEDIUM", "HIGH"]),
    number("STATINT", "1800"), choice("STATMQI", &["OFF", "ON", "NONE"]), choice("STATQ", &["OFF", "ON", "NONE"]),
    choice("STRSTPEV", &["ENABLED", "DISABLED"]), number("TREELIFE", "1800"), number("TRIGINT", "999999999"),
    text("REPOS").warns(NO_CLUSTERS), text("REPOSNL").warns(NO_CLUSTERS), text("PARENT").warns(NO_CLUSTERS),
    text("CHADEXIT").warns("No exit is run."), text("CLWLEXIT").warns("No exit is run."), text("SSLCRLNL").blocks(NO_CHECKED_TLS),
    secret("SSLCRYP").blocks(NO_CHECKED_TLS), choice("SSLFIPS", &["NO", "YES"]).blocks(NO_CHECKED_TLS),
    word("SUITEB", "NONE").blocks(NO_CHECKED_TLS),
];

/// Of local and model queues.
#[rustfmt::skip]
pub const QUEUE: &[Attribute] = &[
    choice("ACCTQ", &["QMGR", "OFF", "ON"]), text("CFSTRUCT"), text("CLCHNAME"), choice("DEFSOPT", &["SHARED", "EXCL"]),
    choice("DISTL", &["NO", "YES"]), choice("IMGRCOVQ", &["QMGR", "YES", "NO"]),
    choice("INDXTYPE", &["NONE", "MSGID", "CORRELID", "GROUPID", "MSGTOKEN"]),
    choice("MONQ", &["QMGR", "OFF", "LOW", "MEDIUM", "HIGH"]), choice("QSVCIEV", &["NONE", "HIGH", "OK"]),
    number("QSVCINT", "999999999"), number("RETINTVL", "999999999"), choice("STATQ", &["QMGR", "OFF", "ON"]), text("STGCLASS"),
    choice("CLWLUSEQ", &["QMGR", "LOCAL", "ANY"]),
    choice("NPMCLASS", &["NORMAL", "HIGH"]).warns("A non-persistent message never survives a restart."),
];

#[rustfmt::skip]
pub const ANY_QUEUE: &[Attribute] = &[
    number("CLWLPRTY", "0"), number("CLWLRANK", "0"), choice("DEFBIND", &["OPEN", "NOTFIXED", "GROUP"]),
    choice("DEFPRESP", &["SYNC", "ASYNC"]), choice("DEFREADA", &["NO", "YES", "DISABLED"]),
    choice("OTELPCTL", &["QMGR", "MANUAL", "AUTO"]), choice("OTELTRAC", &["QMGR", "OFF", "ON"]),
    choice("PROPCTL", &["COMPAT", "ALL", "FORCE", "NONE", "V6COMPAT"]),
    choice("QSGDISP", &["QMGR", "COPY", "GROUP", "PRIVATE", "SHARED"]), choice("SCOPE", &["QMGR", "CELL"]),
    text("CLUSTER").warns(NO_CLUSTERS), text("CLUSNL").warns(NO_CLUSTERS),
];

/// Of every type of channel.
#[rustfmt::skip]
pub const CHANNEL: &[Attribute] = &[
    number("BATCHHB", "0"), text("CERTLABL"), list("COMPHDR"), list("COMPMSG"),
    choice("DEFCDISP", &["PRIVATE", "SHARED", "FIXSHARED"]), word("KAINT", "AUTO"), text("MCANAME"),
    choice("MCATYPE", &["PROCESS", "THREAD"]), text("MODENAME"), choice("MONCHL", &["QMGR", "OFF", "LOW", "MEDIUM", "HIGH"]),
    text("MRDATA"), list("MSGDATA"), secret("PASSWORD"), choice("PROPCTL", &["COMPAT", "ALL", "NONE"]),
    choice("QSGDISP", &["QMGR", "COPY", "GROUP", "PRIVATE"]), list("RCVDATA"), text("SCYDATA"), list("SENDDATA"),
    choice("STATCHL", &["QMGR", "OFF", "LOW", "MEDIUM", "HIGH"]), text("TPNAME"), text("USERID"),
    text("LOCLADDR").warns("The system picks the address that a call comes from."), text("MREXIT").blocks(NO_EXITS),
    list("MSGEXIT").blocks(NO_EXITS), list("RCVEXIT").blocks(NO_EXITS), text("SCYEXIT").blocks(NO_EXITS),
    list("SENDEXIT").blocks(NO_EXITS),
    choice("PUTAUT", &["DEF", "CTX", "ONLYMCA", "ALTMCA"]).blocks("Only the rights of MCAUSER can be checked, so the channel does not run."),
    choice("SPLPROT", &["PASSTHRU", "REMOVE", "ASPOLICY"]).blocks("No message is signed or encrypted, so the channel does not run."),
];

#[rustfmt::skip]
pub const SVRCONN: &[Attribute] = &[
    number("DISCINT", "0"),
];

/// Of CLNTCONN, and of the types that never run.
#[rustfmt::skip]
pub const OTHER_CHANNEL: &[Attribute] = &[
    choice("AFFINITY", &["PREFERRED", "NONE"]), word("AMQPKA", "AUTO"), number("BACKLOG", "0"), number("BATCHINT", "0"),
    number("BATCHLIM", "5000"), number("BATCHSZ", "50"), number("CLNTWGHT", "0"), text("CLUSNL"), text("CLUSTER"),
    number("CLWLPRTY", "0"), number("CLWLRANK", "0"), number("CLWLWGHT", "50"), text("CONNAME"), choice("CONVERT", &["NO", "YES"]),
    choice("DEFRECON", &["NO", "YES", "QMGR", "DISABLED"]), text("DESCR"), number("DISCINT", "6000"), number("HBINT", "300"),
    text("JAASCFG"), number("LONGRTY", "999999999"), number("LONGTMR", "1200"), number("MAXINST", "999999999"),
    number("MAXMSGL", "4194304"), text("MCAUSER"), number("MRRTY", "10"), number("MRTMR", "1000"), number("NETPRTY", "0"),
    choice("NPMSPEED", &["FAST", "NORMAL"]), number("PORT", "0"), list("PROTOCOL"), text("QMNAME"), number("SEQWRAP", "999999999"),
    number("SHARECNV", "10"), number("SHORTRTY", "10"), number("SHORTTMR", "60"), choice("SSLCAUTH", &["REQUIRED", "OPTIONAL"]),
    text("SSLCIPH"), secret("SSLKEYP"), text("SSLKEYR"), text("SSLPEER"), text("TMPMODEL"), text("TMPQPRFX"), text("TPROOT"),
    choice("TRPTYPE", &["TCP", "LU62", "NETBIOS", "SPX"]), choice("USECLTID", &["NO", "YES"]), choice("USEDLQ", &["YES", "NO"]),
];

#[rustfmt::skip]
pub const TOPIC: &[Attribute] = &[
    choice("CLROUTE", &["DIRECT", "TOPICHOST"]), text("COMMINFO"),
    choice("DEFPRESP", &["ASPARENT", "SYNC", "ASYNC"]), choice("PROXYSUB", &["FIRSTUSE", "FORCE"]),
    choice("PUBSCOPE", &["ASPARENT", "QMGR", "ALL"]), choice("QSGDISP", &["QMGR", "COPY", "GROUP"]),
    choice("SUBSCOPE", &["ASPARENT", "QMGR", "ALL"]), choice("TYPE", &["LOCAL"]), text("CLUSTER").warns(NO_CLUSTERS),
    choice("MCAST", &["ASPARENT", "DISABLED", "ENABLED", "ONLY"]),
];

#[rustfmt::skip]
pub const SUBSCRIPTION: &[Attribute] = &[
    text("DESTCORL"), choice("PSPROP", &["MSGPROP", "NONE", "COMPAT", "RFH2"]), text("PUBACCT"), text("PUBAPPID"),
    word("PUBPRTY", "ASPUB"), choice("SUBSCOPE", &["ALL", "QMGR"]), text("USERDATA"), choice("VARUSER", &["ANY", "FIXED"]),
    word("EXPIRY", "UNLIMITED").warns("A subscription never expires."),
    choice("WSCHEMA", &["TOPIC", "CHAR"]).blocks("It cannot choose its publications in this way, so it takes none."),
    choice("REQONLY", &["NO", "YES"]).blocks("It cannot choose its publications in this way, so it takes none."),
    number("SUBLEVEL", "1").blocks("It cannot choose its publications in this way, so it takes none."),
];

#[rustfmt::skip]
pub const PROCESS: &[Attribute] = &[
    word("APPLTYPE", "UNIX"), choice("QSGDISP", &["QMGR", "COPY", "GROUP"]),
];

#[rustfmt::skip]
pub const AUTHINFO: &[Attribute] = &[
    choice("AUTHENMD", &["OS", "PAM"]), choice("AUTHORMD", &["OS", "SEARCHGRP", "SEARCHUSR", "SRCHGRPSN"]), text("BASEDNG"),
    text("BASEDNU"), text("CLASSGRP"), text("CLASSUSR"), text("CONNAME"), text("FINDGRP"), text("GRPFIELD"), secret("LDAPPWD"),
    text("LDAPUSER"), choice("NESTGRP", &["NO", "YES"]), text("OCSPURL"), choice("SECCOMM", &["NO", "YES", "ANON"]),
    text("SHORTUSR"), text("USRFIELD"),
];

#[rustfmt::skip]
pub const TRANSPORT: &[Attribute] = &[
    choice("TRPTYPE", &["TCP", "LU62", "NETBIOS", "SPX"]).blocks("TCP is the only transport, so with another it does not run."),
];

/// What only the other transports need.
#[rustfmt::skip]
pub const LISTENER: &[Attribute] = &[
    number("ADAPTER", "0"), number("COMMANDS", "0"), text("LOCLNAME"), number("NTBNAMES", "0"), number("SESSIONS", "0"),
    number("SOCKET", "0"), text("TPNAME"),
];

#[rustfmt::skip]
pub const COMMINFO: &[Attribute] = &[
    text("DESCR"), choice("TYPE", &["MULTICAST"]), choice("BRIDGE", &["DISABLED", "ENABLED"]), word("CCSID", "ASPUB"),
    choice("COMMEV", &["DISABLED", "ENABLED", "EXCEPTION"]), word("ENCODING", "ASPUB"), text("GRPADDR"), number("MCHBINT", "2000"),
    choice("MCPROP", &["ALL", "REPLY", "USER", "NONE", "COMPAT"]), number("MONINT", "60"), number("MSGHIST", "100"),
    choice("NSUBHIST", &["NONE", "ALL"]), number("PORT", "1414"),
];

#[rustfmt::skip]
pub const SERVICE: &[Attribute] = &[
    text("DESCR"), choice("SERVTYPE", &["COMMAND", "SERVER"]), text("STARTARG"), text("STARTCMD"), text("STDERR"), text("STDOUT"),
    text("STOPARG"), text("STOPCMD"),
    choice("CONTROL", &["MANUAL", "QMGR", "STARTONLY"]).warns("The broker starts no program. Run this one under systemd."),
];

#[rustfmt::skip]
pub const CHLAUTH: &[Attribute] = &[
    text("CUSTOM"),
];

#[rustfmt::skip]
pub const NAMELIST: &[Attribute] = &[
    DESCR, text("NLTYPE"), row("NAMES", List(&Name), "", "").role(Role::NoEffect),
    Attribute::count("NAMCOUNT", StatusField::Names, "How many names it has."),
];
