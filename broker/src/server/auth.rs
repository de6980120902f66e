//! Finds out who a caller is: checks its password, looks up its groups, and applies the engine's rules.
//!
//! Invariant: passwords are hashed one at a time and off the network's threads, so guessing stalls no message.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use argon2::Argon2;
use argon2::password_hash::{PasswordHash, PasswordHasher, PasswordVerifier, SaltString};
use keelmq_protocol::{Login, Quoted, Reason, Refusal};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::os_users::groups_of;
use super::shared_engine::SharedEngine;
use crate::engine::{Caller, PasswordPolicy, Peer};
use crate::token_bucket::{Rate, TokenBucket};

/// An address may give ten wrong passwords at once, and then one every six seconds.
const WRONG_PASSWORDS: Rate = Rate {
    interval: Duration::from_secs(6),
    burst: Duration::from_secs(9 * 6),
};
const MAX_VERIFIED: usize = 100_000;

/// Checked for an unknown user, so that the time of an answer does not reveal which users exist.
static DECOY_HASH: LazyLock<String> = LazyLock::new(|| hash_password("").unwrap_or_default());

pub fn hash_password(password: &str) -> anyhow::Result<String> {
    let mut salt = [0; 16];
    getrandom::fill(&mut salt)?;
    let hash = SaltString::encode_b64(&salt).and_then(|salt| {
        Ok(Argon2::default()
            .hash_password(password.as_bytes(), &salt)?
            .to_string())
    });
    hash.map_err(|error| anyhow::anyhow!("cannot hash the password: {error}"))
}

/// Blocks while it hashes. `hash` is `None` for an unknown user.
fn matches_hash(password: &str, hash: Option<&str>) -> bool {
    let matches = PasswordHash::new(hash.unwrap_or(&DECOY_HASH)).is_ok_and(|hash| {
        Argon2::default()
            .verify_password(password.as_bytes(), &hash)
            .is_ok()
    });
    matches && hash.is_some()
}

enum PasswordCheck {
    Right,
    Wrong,
    TooManyTries,
}

pub(super) struct Authenticator {
    started: Instant,
    /// By address. `None` stands for the Unix socket.
    wrong_passwords: Mutex<HashMap<Option<IpAddr>, TokenBucket>>,
    hashing: Arc<Semaphore>,
    /// Digests of a stored hash with its right password. They spare each HTTP request the hashing.
    verified: Mutex<HashSet<[u8; 32]>>,
}

impl Authenticator {
    pub fn new() -> Self {
        Self {
            started: Instant::now(),
            wrong_passwords: Mutex::default(),
            hashing: Semaphore::new(1).into(),
            verified: Mutex::default(),
        }
    }

    pub async fn authenticate(
        &self,
        engine: &SharedEngine,
        mut caller: Caller,
        login: Option<Login>,
    ) -> Result<Peer, Refusal> {
        if let Some(login) = login {
            caller.login = self.user_of(engine, &caller, login).await?;
        }
        if !caller.is_local_administrator()
            && let Some(user) = engine.with_engine(|engine| engine.user_of(&caller))
        {
            look_up_groups(engine, user).await;
        }
        engine.with_engine(|engine| engine.screen(&caller))
    }

    /// The user that a login proves. None if passwords are not checked.
    pub async fn user_of(
        &self,
        engine: &SharedEngine,
        caller: &Caller,
        login: Login,
    ) -> Result<Option<String>, Refusal> {
        match engine.with_engine(|engine| engine.password_policy(caller, &login.user)) {
            Some(policy) => self.log_in(engine, caller, login, policy).await.map(Some),
            None => Ok(None),
        }
    }

    /// Returns the user's name if the password is right. The cause of a refusal goes to the audit log.
    async fn log_in(
        &self,
        engine: &SharedEngine,
        caller: &Caller,
        Login { user, password }: Login,
        PasswordPolicy { hash, delay }: PasswordPolicy,
    ) -> Result<String, Refusal> {
        let deny = |text: String| engine.with_engine(|engine| engine.deny(text));
        let cause = match hash {
            Some(_) => "the password is wrong. Set one with `keelmq user passwd`",
            None => "there is no such user with a password. Set one with `keelmq user add`",
        };
        match self.check_password(caller.address, password, hash).await {
            PasswordCheck::Right => Ok(user),
            PasswordCheck::Wrong => {
                let user = Quoted(&user);
                let refusal = deny(format!(
                    "{caller} is not admitted as {user}, because {cause}."
                ));
                tokio::time::sleep(delay).await;
                Err(refusal)
            }
            PasswordCheck::TooManyTries => {
                let logged = deny(format!(
                    "{caller} is not admitted, because its address has given too many wrong passwords. \
                     It gets one more try each {:?}.",
                    WRONG_PASSWORDS.interval
                ));
                let text = format!(
                    "Too many wrong passwords came from this address. Try again later. {}",
                    logged.text
                );
                Err(Refusal::new(Reason::MAX_CONNS_LIMIT_REACHED, text))
            }
        }
    }

    async fn check_password(
        &self,
        address: Option<IpAddr>,
        password: String,
        hash: Option<String>,
    ) -> PasswordCheck {
        let digest = Sha256::new()
            .chain_update(hash.as_deref().unwrap_or_default())
            .chain_update([0])
            .chain_update(&password)
            .finalize()
            .into();
        // The permit also covers the limit on wrong passwords, so that parallel guesses cannot exceed it.
        let permit = Arc::clone(&self.hashing)
            .acquire_owned()
            .await
            .expect("the semaphore is never closed");
        if !self.may_try(address) {
            return PasswordCheck::TooManyTries;
        }
        if self.verified.lock().contains(&digest) {
            return PasswordCheck::Right;
        }
        // The permit goes with the hashing, which continues even if this caller leaves.
        let hashing =
            tokio::task::spawn_blocking(move || (matches_hash(&password, hash.as_deref()), permit));
        let (is_right, _permit) = hashing.await.expect("hashing does not panic");
        if is_right {
            self.remember_verified(digest);
            PasswordCheck::Right
        } else {
            self.count_wrong_password(address);
            PasswordCheck::Wrong
        }
    }

    fn may_try(&self, address: Option<IpAddr>) -> bool {
        let now = self.started.elapsed();
        let mut buckets = self.wrong_passwords.lock();
        buckets
            .get_mut(&address)
            .is_none_or(|bucket| bucket.wait(WRONG_PASSWORDS, now).is_none())
    }

    fn count_wrong_password(&self, address: Option<IpAddr>) {
        let now = self.started.elapsed();
        let mut buckets = self.wrong_passwords.lock();
        buckets.retain(|_, bucket| !bucket.is_full(now));
        buckets
            .entry(address)
            .or_default()
            .take(WRONG_PASSWORDS, now);
    }

    fn remember_verified(&self, digest: [u8; 32]) {
        let mut verified = self.verified.lock();
        if verified.len() == MAX_VERIFIED {
            verified.clear();
        }
        verified.insert(digest);
    }
}

/// Tells the engine a user's groups in the operating system. Its user database may be on the network.
pub async fn look_up_groups(engine: &SharedEngine, user: String) {
    let name = user.clone();
    if let Ok(groups) = tokio::task::spawn_blocking(move || groups_of(&name)).await {
        engine.with_engine(|engine| engine.note_os_groups(&user, groups));
    }
}
