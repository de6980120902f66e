//! The one decision on whether a client or another broker gets in, and as whom.
//!
//! Invariant: without a password, a certificate or a rule that names it, nothing from another host is
//! admitted, and an untrusted user of this host gets only the rights that SET AUTHREC has granted.
//! An administrator can turn that off with CHLAUTH(DISABLED).

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{DistinguishedName, Quoted, Refusal, Secured, needs_tls13};

use super::owner::{Owner, TRUSTED_USERS};
use super::rules::{self, Evidence, Rule};
use super::{ANONYMOUS, Access, Peer, REMOTE_ADMINISTRATORS};
use crate::engine::catalog::Catalog;
use crate::engine::env::Level;
use crate::engine::store::Store;
use crate::objects::{
    AuthInfoConfig, ChannelDef, Config, DEFAULT_CLIENT_CHANNEL, Namespace, Object, PasswordCheck,
    Rights, UserSource, in_mqsc,
};

/// What the driver has found out about a new connection.
#[derive(Debug, Clone, Default)]
pub struct Caller {
    /// None on the socket.
    pub address: Option<IpAddr>,
    /// On the socket: its user, and whether that is root or the broker's own.
    pub os_user: Option<(String, bool)>,
    pub owner: Owner,
    /// Its process id, on the socket.
    pub process: Option<u32>,
    pub secured: Option<Arc<Secured>>,
    pub channel: Option<String>,
    /// The user whose password was right.
    pub login: Option<String>,
    /// The name that another broker gives.
    pub qmgr: Option<String>,
    pub application: String,
    /// The container id of an AMQP client.
    pub client_id: Option<Arc<str>>,
}

impl Caller {
    fn channel_name(&self) -> &str {
        self.channel.as_deref().unwrap_or(DEFAULT_CLIENT_CHANNEL)
    }

    pub fn is_local_administrator(&self) -> bool {
        matches!(self.os_user, Some((_, true))) && self.login.is_none()
    }

    fn is_client(&self) -> bool {
        self.qmgr.is_none()
    }

    fn subject(&self) -> Option<&DistinguishedName> {
        self.secured.as_ref()?.subject.as_ref()
    }
}

impl std::fmt::Display for Caller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.qmgr, &self.os_user) {
            (Some(qmgr), _) => write!(f, "queue manager {}", Quoted(qmgr))?,
            (_, Some((user, _))) => write!(
                f,
                "{} of {} on the socket",
                Quoted(&self.application),
                Quoted(user)
            )?,
            _ => write!(f, "client {}", Quoted(&self.application))?,
        }
        if let Some(address) = self.address {
            write!(
                f,
                " at {address}, on channel {}",
                Quoted(self.channel_name())
            )?;
        }
        if let Some(user) = &self.login {
            write!(f, ", with the password of {}", Quoted(user))?;
        }
        if let Some(subject) = self.subject() {
            write!(f, ", with the certificate {subject}")?;
        }
        Ok(())
    }
}

/// How to check a password that was given.
pub struct PasswordPolicy {
    /// None for a user that is unknown, or has no password.
    pub hash: Option<String>,
    pub delay: Duration,
}

/// The queue manager's CONNAUTH. The error is why no client can be checked.
pub(super) fn auth_info(catalog: &Catalog) -> Result<Option<&AuthInfoConfig>, String> {
    let Some(name) = &catalog.qmgr().config.auth_info else {
        return Ok(None);
    };
    let fault = match catalog
        .lookup(Namespace::AuthInfo, name)
        .map(|info| &info.config)
    {
        Some(Config::AuthInfo(info)) => match &info.unbuilt_type {
            None => return Ok(Some(info)),
            Some(unbuilt) => format!("has AUTHTYPE({unbuilt}), which is not built"),
        },
        _ => "does not exist".to_owned(),
    };
    Err(format!(
        "CONNAUTH({name}) {fault}. Use ALTER QMGR CONNAUTH(SYSTEM.DEFAULT.AUTHINFO.IDPWOS), and `keelmq user add`."
    ))
}

fn password_check(catalog: &Catalog, caller: &Caller) -> PasswordCheck {
    match auth_info(catalog) {
        Ok(Some(info)) if caller.address.is_some() => info.over_tcp,
        Ok(Some(info)) => info.on_socket,
        _ => PasswordCheck::None,
    }
}

/// None if passwords are not checked, so that one proves nothing.
pub fn password_policy(catalog: &Catalog, caller: &Caller, user: &str) -> Option<PasswordPolicy> {
    if password_check(catalog, caller) == PasswordCheck::None {
        return None;
    }
    let hash = match catalog
        .lookup(Namespace::User, user)
        .map(|user| &user.config)
    {
        Some(Config::User(user)) => user.password_hash.clone(),
        _ => None,
    };
    Some(PasswordPolicy {
        hash,
        delay: auth_info(catalog).ok()??.failure_delay,
    })
}

/// The decision on one caller, while it is being made.
struct Admission<'a> {
    access: &'a Access,
    catalog: &'a Catalog,
    caller: &'a Caller,
    /// The rule that decided, if one did.
    rule: Option<Rule<'a>>,
    /// The rules that would have refused the caller, but for WARN(YES).
    warnings: Vec<Rule<'a>>,
    /// Whether the caller has no credentials, so that the decision rests on who runs its program.
    rests_on_owner: bool,
}

impl<'a> Admission<'a> {
    fn new(access: &'a Access, catalog: &'a Catalog, caller: &'a Caller) -> Self {
        Self {
            access,
            catalog,
            caller,
            rule: None,
            warnings: Vec::new(),
            rests_on_owner: false,
        }
    }

    /// Returns the caller's user, or why it is refused.
    fn decide(&mut self) -> Result<&'a str, String> {
        let caller = self.caller;
        let info = if caller.is_client() && !caller.is_local_administrator() {
            auth_info(self.catalog)?
        } else {
            None
        };
        let Some(address) = caller.address else {
            let os_user = caller.os_user.as_ref().map(|(user, _)| user.as_str());
            let user = caller.login.as_deref().or(os_user).unwrap_or_default();
            self.check_password_given(user, PasswordCheck::Optional)?;
            if caller.login.is_none() && !self.access.is_administrator(self.catalog, user) {
                self.check_owner(user)?;
            }
            return Ok(user);
        };
        let channel = self.catalog.lookup_channel(caller.channel_name());
        if let Some(channel) = channel {
            check_tls(channel, caller)?;
        }
        let has_rules = self.catalog.qmgr().has_channel_rules;
        let mapping = if has_rules {
            self.find_mapping(address)?
        } else {
            None
        };
        let user = self.choose_user(mapping, channel, info);
        if has_rules && caller.is_client() {
            self.check_user_not_blocked(if user.is_empty() { ANONYMOUS } else { user })?;
        }
        self.rule = mapping;
        let has_proof = mapping.is_some() || caller.login.is_some() || caller.subject().is_some();
        // Where a password is required, joining a group would not help, so a local caller hears of that first.
        let password = self.check_password_given(
            user,
            mapping.map_or(PasswordCheck::Optional, |rule| rule.config.password_check),
        );
        if !has_proof && (password.is_ok() || !caller.owner.is_local()) {
            self.check_owner(user)?;
        }
        password.map(|()| user)
    }

    /// Decides on a caller that has no credentials, and would be admitted as `user`.
    fn check_owner(&mut self, user: &str) -> Result<(), String> {
        let caller = self.caller;
        let qmgr = self.catalog.qmgr();
        // A channel without a user is exempt from authority records, so they cannot hold it back.
        let rights_decide = qmgr.enforces_rights && (caller.is_client() || !user.is_empty());
        if !qmgr.has_channel_rules || (rights_decide && caller.owner.is_local()) {
            return Ok(());
        }
        self.rests_on_owner = true;
        if matches!(caller.owner, Owner::Trusted(_)) {
            return Ok(());
        }
        let objection = caller.owner.objection();
        let password = "a password from `keelmq user add`";
        let Some(address) = caller.address else {
            return Err(format!(
                "{objection} {password}, or rights with SET AUTHREC."
            ));
        };
        if caller.is_client() && caller.owner != Owner::Remote {
            // A rule for loopback would admit every local user, and all that a proxy forwards.
            return Err(format!("{objection} {password}, or a certificate."));
        }
        let password = if caller.is_client() {
            format!("{password}, ")
        } else {
            String::new()
        };
        let profile = in_mqsc(caller.channel_name());
        Err(format!(
            "{objection} {password}a certificate, or a rule: SET CHLAUTH({profile}) TYPE(ADDRESSMAP) ADDRESS('{address}') USERSRC(CHANNEL)"
        ))
    }

    fn apply_block(&mut self, rule: Rule<'a>) -> Result<(), String> {
        if rule.config.only_warns {
            self.warnings.push(rule);
            return Ok(());
        }
        self.rule = Some(rule);
        Err(format!(
            "the rule {rule} refuses it. Remove that with ACTION(REMOVE), or add a more specific one."
        ))
    }

    fn find_mapping(&mut self, address: IpAddr) -> Result<Option<Rule<'a>>, String> {
        if let Some(rule) = rules::address_block(self.catalog, address) {
            self.apply_block(rule)?;
        }
        let caller = self.caller;
        let evidence = Evidence {
            channel: caller.channel_name(),
            address,
            secured: caller.secured.as_deref(),
            login: caller.login.as_deref(),
            qmgr: caller.qmgr.as_deref(),
        };
        for rule in rules::mappings(self.catalog, &evidence) {
            if rule.config.user_source != UserSource::NoAccess {
                return Ok(Some(rule));
            }
            self.apply_block(rule)?;
        }
        Ok(None)
    }

    fn choose_user(
        &self,
        mapping: Option<Rule<'a>>,
        channel: Option<ChannelDef<'a>>,
        info: Option<&AuthInfoConfig>,
    ) -> &'a str {
        let caller = self.caller;
        let mapped = match mapping.map(|rule| &rule.config.user_source) {
            Some(UserSource::Mapped(user)) => Some(user.as_str()),
            _ => None,
        };
        let login = caller.login.as_deref();
        let adopted = login.filter(|_| info.is_some_and(|info| info.adopts_user));
        let of_channel = channel.map(|channel| channel.config.user.as_str());
        let of_certificate = caller
            .subject()
            .and_then(|subject| subject.values("CN").next());
        let of_certificate =
            of_certificate.filter(|name| caller.is_client() && !name.contains(char::is_control));
        [mapped, adopted, of_channel, login, of_certificate]
            .into_iter()
            .flatten()
            .find(|user| !user.is_empty())
            .unwrap_or_default()
    }

    fn check_user_not_blocked(&mut self, user: &str) -> Result<(), String> {
        let is_exempt = self.caller.login.as_deref() == Some(user)
            && self
                .access
                .groups_of(self.catalog, user)
                .any(|group| group == REMOTE_ADMINISTRATORS);
        let is_administrator = !is_exempt && self.access.is_administrator(self.catalog, user);
        for rule in rules::user_blocks(
            self.catalog,
            self.caller.channel_name(),
            user,
            is_administrator,
        ) {
            self.apply_block(rule)?;
        }
        Ok(())
    }

    fn check_password_given(&self, user: &str, of_rule: PasswordCheck) -> Result<(), String> {
        let caller = self.caller;
        if caller.login.is_some() || !caller.is_client() || caller.is_local_administrator() {
            return Ok(());
        }
        let needs_password = |check: &PasswordCheck| match check {
            PasswordCheck::Required => true,
            PasswordCheck::RequiredOfAdministrators => {
                self.access.is_administrator(self.catalog, user)
            }
            PasswordCheck::None | PasswordCheck::Optional => false,
        };
        match [password_check(self.catalog, caller), of_rule]
            .into_iter()
            .find(needs_password)
        {
            Some(check) => Err(format!(
                "it has no checked password, and the check is {}. Make a user with `keelmq user add`, and connect with --user and --password-file.",
                check.keyword()
            )),
            None => Ok(()),
        }
    }
}

impl Access {
    /// The user that a caller would be admitted as, whose groups the driver then looks up.
    pub fn user_of(&self, catalog: &Catalog, caller: &Caller) -> Option<String> {
        Admission::new(self, catalog, caller)
            .decide()
            .ok()
            .filter(|user| !user.is_empty())
            .map(str::to_owned)
    }

    pub fn admit(&mut self, store: &mut Store, caller: &Caller) -> Result<Peer, Refusal> {
        let mut admission = Admission::new(self, store.catalog(), caller);
        let outcome = admission.decide().map(Arc::<str>::from);
        let is_told_why = admission.rests_on_owner && caller.owner != Owner::Remote;
        let warnings: Vec<String> = admission
            .warnings
            .iter()
            .map(|rule| format!("The rule {rule} has WARN(YES), and would refuse {caller}."))
            .collect();
        for warning in warnings {
            store.env.log(Level::Refusal, warning);
        }
        let user = outcome.map_err(|why| {
            let mut refusal = self.deny(
                &mut store.env,
                format_args!("{caller} is not admitted, because {why}"),
            );
            if is_told_why {
                let end = if why.ends_with('.') { "" } else { "." };
                refusal.text = format!(
                    "The caller is not admitted, because {why}{end} {}",
                    refusal.text
                );
            }
            refusal
        })?;
        let peer = Peer {
            administers: caller.is_local_administrator()
                || self.is_administrator(store.catalog(), &user),
            is_unnamed_channel: !caller.is_client() && user.is_empty(),
            user,
            client_id: caller.client_id.clone(),
            application: caller.application.as_str().into(),
            address: caller.address,
            local_user: caller.owner.name().map(Arc::from),
            process: caller.process,
            secured: caller.secured.clone(),
        };
        if caller.is_client() {
            self.authorise_qmgr(store, &peer, Rights::CONNECT)?;
        }
        Ok(peer)
    }

    /// For MATCH(RUNCHECK): the rule that decides, and the outcome in words.
    pub fn check_admission<'a>(
        &'a self,
        catalog: &'a Catalog,
        caller: &'a Caller,
    ) -> (Option<&'a Object>, String) {
        let mut admission = Admission::new(self, catalog, caller);
        let outcome = match admission.decide() {
            Ok(user) if admission.rests_on_owner => format!(
                "It is admitted as {}, if it runs as {TRUSTED_USERS}.",
                Peer::named(user, false)
            ),
            Ok(user) => format!("It is admitted as {}.", Peer::named(user, false)),
            Err(why) => format!("It is refused, because {why}"),
        };
        (admission.rule.map(|rule| rule.object), outcome)
    }
}

fn check_tls(channel: ChannelDef, caller: &Caller) -> Result<(), String> {
    let cipher = &channel.cipher;
    let needs_certificate =
        !channel.peer_name.is_empty() || (!cipher.is_empty() && channel.requires_certificate);
    match (&caller.secured, caller.subject()) {
        (None, _) if !cipher.is_empty() || needs_certificate => Err(format!(
            "it came without TLS, which {channel} needs. Connect with --ca, or set SSLCIPH at the other end."
        )),
        (Some(secured), _) if needs_tls13(cipher) && !secured.is_tls13 => Err(format!(
            "it came with TLS 1.2, and {channel} has SSLCIPH({cipher})."
        )),
        (_, None) if needs_certificate => Err(format!(
            "it has no certificate, which {channel} needs. Connect with --cert and --key-file."
        )),
        (_, Some(subject))
            if !channel
                .peer_pattern
                .as_ref()
                .is_some_and(|pattern| pattern.matches(subject)) =>
        {
            Err(format!(
                "{channel} has SSLPEER({}).",
                in_mqsc(&channel.peer_name)
            ))
        }
        _ => Ok(()),
    }
}
