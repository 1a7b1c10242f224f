//! Admins who come and are revoked, and then try each machine.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use futures_util::future::join_all;
use hearth_client::Connection;
use hearth_model::Reason;
use hearth_pki::tls::Credential;
use hearth_pki::{Certificate, PrivateKey};
use hearth_proto::v1::{
    GetConfigRequest, InviteUserRequest, LoginRequest, RenewUserCertificateRequest,
    RevokeUserRequest,
};

use crate::caller::client;
use crate::history::{Event, lock};
use crate::world::{MACHINES, World};

/// So many are kept, so that a user is in snapshots and can have a bit flipped before being revoked.
const ACTIVE: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(3);

pub struct Users<'a> {
    world: &'a World,
    /// Both are oldest first.
    active: Mutex<VecDeque<User>>,
    revoked: Mutex<Vec<User>>,
}

#[derive(Clone)]
struct User {
    name: String,
    key: Credential,
    certificate: Credential,
}

/// What a user calls with. A certificate expires, but the key would get another at any time.
#[derive(Clone, Copy)]
enum Proof {
    Certificate,
    Key,
}

impl<'a> Users<'a> {
    pub fn new(world: &'a World) -> Self {
        Self { world, active: Mutex::default(), revoked: Mutex::default() }
    }

    pub fn add(&self) -> anyhow::Result<()> {
        let World { callers, hosts, runtime, .. } = self.world;
        let (name, through) = (format!("u{}", fastrand::u32(..)), self.world.likely_curator());
        let (key, token) = (PrivateKey::generate(), hearth_pki::generate_token());
        let secret: String = token.expose().into();
        let invitation = InviteUserRequest {
            name: name.clone(),
            role: "admin".into(),
            secret: secret.clone(),
            ..Default::default()
        };
        let invite =
            async |curator: Connection| curator.users().invite_user(invitation.clone()).await;
        runtime.block_on(callers[through].call("InviteUser", invite))?;

        let (request, proof) =
            (LoginRequest { name: name.clone(), secret }, Credential::self_signed(&key)?);
        let login = async |curator: Connection| curator.users().login(request.clone()).await;
        let newcomer = client(hosts[through].address, Some(proof.clone()), TIMEOUT);
        let reply = runtime.block_on(newcomer.call("Login", login))?;
        let certificate = Certificate::try_from(reply.certificate.as_slice())?;
        let user = User { name, key: proof, certificate: Credential::new(&key, [&certificate])? };
        // A refusal after the revocation means something only if the same call was served before.
        for proof in [Proof::Certificate, Proof::Key] {
            let is_served = runtime.block_on(self.call(&user, proof, through));
            ensure!(is_served == Some(true), "a new user is not served");
        }
        lock(&self.active).push_back(user);
        Ok(())
    }

    pub fn replace_one(&self) -> anyhow::Result<()> {
        let count = lock(&self.active).len();
        if count <= ACTIVE {
            self.add()?;
        }
        if count >= ACTIVE { self.revoke_oldest() } else { Ok(()) }
    }

    /// Right afterwards is when a member that is behind or wrong would still serve them.
    pub fn revoke_oldest(&self) -> anyhow::Result<()> {
        let user = lock(&self.active).front().context("there is no user")?.clone();
        let request = RevokeUserRequest { name: user.name.clone() };
        let revoke = async |curator: Connection| curator.users().revoke_user(request.clone()).await;
        let caller = &self.world.callers[self.world.likely_curator()];
        let outcome = self.world.runtime.block_on(caller.call("RevokeUser", revoke));
        // A user whom the cluster has lost would otherwise hold up all later ones.
        if outcome.as_ref().err().is_none_or(|refusal| refusal.reason == Reason::NotFound) {
            lock(&self.active).retain(|other| other.name != user.name);
        }
        outcome?;
        self.world.history.record(Event::Revoked { user: user.name.clone() });
        lock(&self.revoked).push(user.clone());
        self.try_everywhere(&user, Proof::Certificate);
        Ok(())
    }

    /// Mostly a recent one, since only a disk from before the revocation would serve them.
    pub fn try_a_revoked_one(&self) -> anyhow::Result<()> {
        let recent = if fastrand::u8(..4) == 0 { usize::MAX } else { 2 * ACTIVE };
        let user = fastrand::choice(lock(&self.revoked).iter().rev().take(recent)).cloned();
        self.try_everywhere(&user.context("no user is revoked")?, Proof::Key);
        Ok(())
    }

    /// Fails unless the member answers.
    pub fn try_first_and_last_revoked(&self, member: usize) -> anyhow::Result<()> {
        let first = lock(&self.revoked).first().cloned();
        let last = lock(&self.revoked).last().cloned();
        for (user, proof) in [(first, Proof::Key), (last, Proof::Certificate)] {
            let user = user.context("no user is revoked")?;
            let answer = self.world.runtime.block_on(self.try_at(&user, proof, member));
            answer
                .with_context(|| format!("{} answers no user", self.world.hosts[member].name()))?;
        }
        Ok(())
    }

    fn try_everywhere(&self, user: &User, proof: Proof) {
        let calls = (0..MACHINES).map(|through| self.try_at(user, proof, through));
        self.world.runtime.block_on(join_all(calls));
    }

    async fn try_at(&self, user: &User, proof: Proof, through: usize) -> Option<()> {
        let began = self.world.history.now();
        let is_served = self.call(user, proof, through).await?;
        let (user, through) = (user.name.clone(), self.world.hosts[through].name().into());
        self.world.history.record(Event::UserCall {
            began,
            user,
            through,
            call: proof.call(),
            is_served,
        });
        Some(())
    }

    /// Whether the user is served. `None` if no curator has answered there.
    async fn call(&self, user: &User, proof: Proof, through: usize) -> Option<bool> {
        let with = |credential: &Credential| {
            client(self.world.hosts[through].address, Some(credential.clone()), TIMEOUT)
        };
        let outcome = match proof {
            Proof::Certificate => {
                let get = async |curator: Connection| {
                    curator.cluster().get_config(GetConfigRequest {}).await
                };
                with(&user.certificate).call(proof.call(), get).await.map(drop)
            }
            Proof::Key => {
                let renew = async |curator: Connection| {
                    curator.users().renew_user_certificate(RenewUserCertificateRequest {}).await
                };
                with(&user.key).call(proof.call(), renew).await.map(drop)
            }
        };
        match outcome.map_err(|refusal| refusal.reason) {
            Err(Reason::Unavailable | Reason::TimedOut) => None,
            outcome => Some(outcome.is_ok()),
        }
    }
}

impl Proof {
    fn call(self) -> &'static str {
        match self {
            Self::Certificate => "GetConfig",
            Self::Key => "RenewUserCertificate",
        }
    }
}
