//! Where the keywords of IBM's MQSC and of keelmq's differ.

use super::vocabulary::{SUBJECTS, Subject, Table, is_listed, look_up};
use crate::objects::{Kind, Namespace};

/// Any command takes these on z/OS, and most objects have them.
const UNBUILT_EVERYWHERE: &str = "CMDSCOPE QSGDISP ALTDATE ALTTIME";

const UNBUILT_OF_QMGR: &str = "ACTCHL ADOPTCHK ADOPTMCA ADVCAP ARCHLOG ARCHSZ AUTHEVSC AUTOCLUS BRIDGEEV CERTQSGL CFCONLOS CHIADAPS \
    CHIDISPS CHISERVP CHKPTCNT CHKPTOPS CHKPTSZ CLUSNL CLUSTER CPILEVEL CURRLOG DATFSSZ DATFSUSE DATPATH DISKLSN DISTL DNSGROUP DNSWLM \
    EVENT EXPRYINT FACILITY GROUPUR GRPLSN GRPNAME GRPROLE IGQ IGQAUT IGQUSER INSTANCE INSTDESC INSTNAME INSTPATH LDAPCONN LOG LOGEXTSZ \
    LOGFSSZ LOGFSUSE LOGINUSE LOGPATH LOGPRIM LOGSEC LOGSTRDA LOGSTRL LOGSTRTI LOGTYPE LOGUTIL LSTRTMR LU62ARM LU62CHL LUGROUP LUNAME \
    MAXCHL MEDIALOG MEDIASZ NHATYPE OPORTMAX OPORTMIN PUBSUB QMFSENC QMFSSZ QMFSUSE QSGNAME QUORUM RCVTIME RCVTMIN RCVTTYPE RECLOG RECSZ \
    REUSESZ SCYCASE SPLCAP SQQMNAME SSLTASKS SYSTEM TCPCHL TCPKEEP TCPNAME TCPSTACK TRAXSTR TRAXTBL TYPE UNICLUS XRCAP";

const UNBUILT_OF_HANDLES: &str = "APPLDESC ASID ASTATE CONNOPTS CONNTAG DEST DESTQMGR EXTCONN EXTURID INQUIRE NID PSBNAME PSTID QMURID \
    READA SET SUBID TASKNO TID TRANSID UOWLOG UOWLOGDA UOWLOGTI UOWSTDA UOWSTTI URDISP URID URTYPE";

const UNBUILT_OF_CHSTATUS: &str = "AMQPKA BUFSRCVD BUFSSENT BYTSRCVD BYTSSENT CHLDISP CHSTADA CHSTATI CLIENTID COMPHDR COMPMSG COMPRATE \
    COMPTIME CURLUWID CURSHCNV EXITTIME JOBNAME KAINT LOCLADDR LSTLUWID MAXSHCNV MCASTAT MCAUSER PORT QMNAME RAPPLTAG RPRODUCT RVERSION \
    SECPROT SHORT SSLCERTI SSLCERTU SSLCIPH SSLKEYDA SSLKEYTI SSLPEER SSLRKEYS STATCHL SUMMARY TPROOT USECLTID XQTIME";

/// Whether IBM MQ has this keyword for the subject, and keelmq may lack it.
pub fn is_unbuilt(subject: Subject, keyword: &str) -> bool {
    let lists: &[&str] = match subject {
        Subject::Object(Kind::QueueManager) | Subject::QmgrStatus => &[UNBUILT_OF_QMGR],
        Subject::QueueStatus => &["CURMAXFS MEDIALOG", UNBUILT_OF_HANDLES],
        Subject::Table(Table::Connections) => &[UNBUILT_OF_HANDLES],
        Subject::ChannelStatus => &[UNBUILT_OF_CHSTATUS],
        Subject::Channel => &["AUTOSTART CHLDISP CLIENTID DATALEN RESETSEQ"],
        Subject::Object(Kind::Listener) => &["INDISP LUNAME"],
        Subject::ListenerStatus => &[
            "ADAPTER BACKLOG COMMANDS CONTROL DESCR LOCLNAME NTBNAMES SESSIONS SOCKET STARTDA STARTTI TPNAME TRPTYPE",
        ],
        Subject::Object(Kind::Topic) => &["CLSTATE CLUSDATE CLUSINFO CLUSQMGR CLUSTIME QMID"],
        Subject::Object(Kind::Subscription) => &["DISTYPE SELTYPE SUBID SUMMARY"],
        Subject::SubscriptionStatus => {
            &["ACTCONN LMSGDATE LMSGTIME MCASTREL RESMDATE RESMTIME SUBID SUBTYPE SUBUSER TOPICSTR"]
        }
        Subject::Table(Table::Topics) => &[
            "ACTCONN CAPEXPRY CLROUTE CLUSTER COMMINFO DEFPRESP DURABLE LMSGDATE LMSGTIME LPUBDATE LPUBTIME MCAST MCASTREL NUMMSGS NUMPUBS \
            PUBCOUNT PUBSCOPE RESMDATE RESMTIME SUBID SUBSCOPE SUBTYPE SUBUSER",
        ],
        Subject::Table(Table::Services) => &[
            "CONTROL DESCR PID SERVTYPE STARTARG STARTCMD STARTDA STARTTI STATUS STDERR STDOUT STOPARG STOPCMD",
        ],
        Subject::Table(Table::Authorities) => &["SERVCOMP"],
        _ if is_queue(subject) => {
            &["CLUSDATE CLUSINFO CLUSQMGR CLUSQT CLUSTIME PSID QMID QTYPE TPIPE"]
        }
        _ => &[],
    };
    lists
        .iter()
        .chain([&UNBUILT_EVERYWHERE])
        .any(|list| is_listed(list, keyword))
}

fn is_queue(subject: Subject) -> bool {
    subject
        .kinds()
        .first()
        .is_some_and(|kind| kind.namespace() == Namespace::Queue)
}

/// What IBM MQ shows of a queue's status. The rest of a queue's keys come from its definition or from keelmq.
const OF_QSTATUS: &str = "QUEUE TYPE CURDEPTH CURFSIZE IPPROCS OPPROCS LGETDATE LGETTIME LPUTDATE LPUTTIME MONQ MSGAGE QTIME UNCOM \
    APPLTAG APPLTYPE BROWSE CHANNEL CONNAME HSTATE INPUT OUTPUT PID USERID";
const OF_QMSTATUS: &str = "QMNAME STATUS CHINIT CMDSERV CONNS HOSTNAME STANDBY STARTDA STARTTI";

const OWN_METRICS: &str =
    "CURBYTES RATEIN RATEOUT QTIME50 QTIME95 QTIME99 APPTIME50 APPTIME95 APPTIME99";
const OWN_OF_QUEUES: &str = "DEDUPINT RETRYMIN RETRYMAX RETRYLIM LEASE MAXRATE MAXWAIT SHEDPRTY KEYFAIL EXCLUSIVE TRIGMIN TRIGMAX TRIGHOLD \
    TRIGREARM DELAYED BLOCKED PARKED RETRIED BACKEDOUT SLOWED LAPSED SHED STRMMISS WORKERS TRIGWAIT TRIGSTAT EXPIRED DAMAGED";
const OWN_OF_QMGR: &str = "MAXHOPS MAXLOGSZ SESSINT DEADEV CURLOGSZ SESSIONS AUTHRECS MAXCONNS MAXCONNIP AUTHEV CURDEPTH UNCOM MSGAGE CONNS \
    CHINIT PROCTIME50 PROCTIME95 PROCTIME99 SYNCTIME50 SYNCTIME95 SYNCTIME99 NETTIME50 NETTIME95 NETTIME99";

/// Whether IBM MQ on Linux could show this key for the type that a DISPLAY names. Both are in capitals.
pub fn is_shown_by_ibm(type_keyword: &str, key: &str) -> bool {
    let Some(subject) = look_up(SUBJECTS, type_keyword) else {
        return true;
    };
    let own: &[&str] = match subject {
        Subject::QueueStatus => return is_listed(OF_QSTATUS, key),
        Subject::QmgrStatus => return is_listed(OF_QMSTATUS, key),
        Subject::Object(Kind::QueueManager) => &[OWN_OF_QMGR, OWN_METRICS],
        _ if is_queue(subject) => &[OWN_OF_QUEUES, OWN_METRICS],
        Subject::Channel => &["CRDATE CRTIME QSGDISP BACKLOG JAASCFG PROTOCOL SSLKEYP SSLKEYR"],
        Subject::ChannelStatus => &["BYTES DEADMSGS DROPPED CURINST LASTRC LASTERR"],
        Subject::Table(Table::Connections) => {
            &["SECPROT SSLPEER SSLRESUMED OPENNAME INPUT OUTPUT BROWSE"]
        }
        Subject::Table(Table::Topics | Table::Transactions | Table::Rules | Table::Authorities) => {
            &[]
        }
        Subject::Object(Kind::Subscription) => &["SHARED NOLOCAL FILTER"],
        Subject::SubscriptionStatus => &["FILTER DEST SKIPPED CURDEPTH ACTIVE"],
        Subject::Object(Kind::User) => &[],
        _ => &["CRDATE CRTIME QSGDISP DEDUPINT NLTYPE"],
    };
    !own.iter().any(|list| is_listed(list, key))
}
