//! A login's life, the same for every kind: one refresh at a time, ahead of expiry, on disk before use.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use agentd_protocol::method::Env;
use anyhow::{Context, Result};
use futures_util::future::{BoxFuture, FutureExt, Shared};
use parking_lot::Mutex;
use tokio::{sync::RwLock, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Error, ErrorKind, Grant, Login,
    login::{self, Token},
};
use crate::{clock, files, http::Route};

/// Keeps hourly tokens fresh overnight, and then lets an idle daemon rest.
const MAX_UNUSED_RENEWALS: u32 = 24;
const MAX_BACKOFF: Duration = Duration::from_secs(300);

type Renewal = Shared<BoxFuture<'static, Result<(), Error>>>;

pub struct Account {
    name: String,
    /// Absent for an exported key, and for a login that is being tried out.
    file: Option<PathBuf>,
    state: Mutex<State>,
    /// Held while the file and `state.login` change together.
    disk: tokio::sync::Mutex<()>,
    refreshes: Arc<RwLock<()>>,
}

#[derive(Default)]
struct State {
    login: Option<Arc<Login>>,
    /// Counts logins and logouts. A renewal from an earlier one is void.
    epoch: u64,
    renewal: Option<Renewal>,
    /// A renewed login that the disk would not take. Its predecessor's refresh token is spent.
    unsaved: Option<Login>,
    timer: Option<AbortOnDropHandle<()>>,
    unused_renewals: u32,
    failures: u32,
    retry_at: u64,
}

impl Account {
    pub fn load(name: &str, file: PathBuf, refreshes: &Arc<RwLock<()>>) -> Result<Arc<Self>> {
        let bytes = files::if_present(fs::read(&file)).with_context(|| format!("cannot read {}", file.display()))?;
        // serde's message could quote the key.
        let damaged = |_| Login {
            ended: Some(format!("{} is damaged", file.display())),
            ..Login::new(Grant::Damaged, &Env::new())
        };
        let login = bytes.map(|bytes| serde_json::from_slice(&bytes).unwrap_or_else(damaged));
        Ok(Self::new(name, Some(file), login, refreshes))
    }

    pub fn in_memory(name: &str, login: Login, refreshes: &Arc<RwLock<()>>) -> Arc<Self> {
        Self::new(name, None, Some(login), refreshes)
    }

    fn new(name: &str, file: Option<PathBuf>, login: Option<Login>, refreshes: &Arc<RwLock<()>>) -> Arc<Self> {
        let state = Mutex::new(State { login: login.map(Arc::new), ..State::default() });
        Arc::new(Self { name: name.to_owned(), file, state, disk: Default::default(), refreshes: refreshes.clone() })
    }

    pub fn login(&self) -> Option<Arc<Login>> {
        self.state.lock().login.clone()
    }

    /// Waits only if the token at hand has expired or is the one that was `refused`.
    pub async fn token(self: &Arc<Self>, route: &Route, refused: Option<&Token>) -> Result<Option<Token>, Error> {
        let mut renewed_epoch = None;
        loop {
            let renewal = {
                let mut state = self.state.lock();
                let login = state.login.clone().ok_or_else(|| Error::new(ErrorKind::NeedsUser, "it was logged out"))?;
                if let Some(reason) = login.end() {
                    return Err(Error::new(ErrorKind::Rejected, reason));
                }
                match &login.grant {
                    Grant::ApiKey { key } => {
                        return Ok(Some(Token { value: key.clone(), expires_at: None, renew_at: None }));
                    }
                    Grant::Local(_) => return Ok(None),
                    _ => state.unused_renewals = 0,
                }
                let will_do = |token: &&Token| match refused {
                    _ if renewed_epoch == Some(state.epoch) => true,
                    Some(refused) => token.value != refused.value && !token.is_due(),
                    None => token.is_usable(),
                };
                if let Some(token) = login.token.as_ref().filter(will_do) {
                    self.plan_renewal(&mut state, route);
                    return Ok(Some(token.clone()));
                }
                renewed_epoch = Some(state.epoch);
                self.renewal(&mut state, route)
            };
            renewal.await?;
        }
    }

    /// Logs in or out, and returns the login that was there.
    pub async fn replace(&self, login: Option<Login>) -> Result<Option<Login>> {
        let _disk = self.disk.lock().await;
        self.write(login.as_ref()).await?;
        Ok(self.state.lock().start_epoch(login))
    }

    /// Gives the login away, once no refresh can rotate it any more.
    pub async fn hand_over(&self) -> Option<Login> {
        loop {
            let renewal = {
                let mut state = self.state.lock();
                match state.renewal.clone() {
                    Some(renewal) => renewal,
                    None => return state.start_epoch(None),
                }
            };
            let _ = renewal.await;
        }
    }

    /// Renews in the background: now if it is time by the wall clock, and else by a timer.
    fn plan_renewal(self: &Arc<Self>, state: &mut State, route: &Route) {
        let renew_at =
            state.login.as_ref().filter(|login| login.ended.is_none()).and_then(|login| login.token.as_ref()?.renew_at);
        let Some(renew_at) = renew_at.filter(|_| state.unused_renewals < MAX_UNUSED_RENEWALS) else { return };
        let wait = renew_at.max(state.retry_at).saturating_sub(clock::now());
        if wait == 0 {
            drop(self.renewal(state, route));
        } else if state.timer.is_none() {
            let (account, route) = (Arc::downgrade(self), route.clone());
            state.timer = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                sleep(Duration::from_millis(wait)).await;
                if let Some(account) = account.upgrade() {
                    let mut state = account.state.lock();
                    state.timer = None;
                    account.plan_renewal(&mut state, &route);
                }
            })));
        }
    }

    /// The renewal in flight, or a new one. It is a task of its own, which no client's leaving cuts short.
    fn renewal(self: &Arc<Self>, state: &mut State, route: &Route) -> Renewal {
        if let Some(renewal) = &state.renewal {
            return renewal.clone();
        }
        let (account, route, epoch) = (self.clone(), route.clone(), state.epoch);
        let task = tokio::spawn(async move {
            let _running = account.refreshes.read().await;
            let result = account.renew(&route, epoch).await;
            let mut state = account.state.lock();
            if state.epoch != epoch {
                return Ok(());
            }
            state.note(&result);
            if let Err(error) = &result {
                tracing::warn!(provider = account.name, "cannot renew the login: {error}");
            }
            account.plan_renewal(&mut state, &route);
            result
        });
        let outcome =
            task.map(|ended| ended.unwrap_or_else(|_| Err(Error::new(ErrorKind::Lasting, "the refresh crashed"))));
        state.renewal.insert(outcome.boxed().shared()).clone()
    }

    async fn renew(&self, route: &Route, epoch: u64) -> Result<(), Error> {
        let (login, unsaved) = {
            let mut state = self.state.lock();
            let Some(login) = state.login.as_deref().filter(|_| state.epoch == epoch).cloned() else { return Ok(()) };
            (login, state.unsaved.take())
        };
        let (next, result) = match unsaved {
            Some(unsaved) if unsaved.token.as_ref().is_some_and(Token::is_usable) => (unsaved, Ok(())),
            unsaved => {
                let login = unsaved.clone().unwrap_or(login);
                match login.clone().renewed(route).await {
                    Ok(next) => (next, Ok(())),
                    Err(error) if error.kind == ErrorKind::Rejected => {
                        (Login { ended: Some(error.message.clone()), token: None, ..login }, Err(error))
                    }
                    Err(error) if unsaved.is_some() => (login, Err(error)),
                    Err(error) => return Err(error),
                }
            }
        };

        let disk = self.disk.lock().await;
        if self.state.lock().epoch != epoch {
            drop(disk);
            // The logout could revoke only the token before this one.
            return if self.login().is_none() { next.revoke(route).await } else { Ok(()) };
        }
        match self.write(Some(&next)).await {
            Ok(()) => self.state.lock().login = Some(next.into()),
            Err(error) => {
                self.state.lock().unsaved = Some(next);
                return Err(Error::new(
                    ErrorKind::Lasting,
                    format!("{error:#}; the login goes on once that is mended"),
                ));
            }
        }
        result
    }

    async fn write(&self, login: Option<&Login>) -> Result<()> {
        let Some(file) = self.file.clone() else { return Ok(()) };
        let bytes = login.map(serde_json::to_vec).transpose()?;
        let write = move || {
            let written = match bytes {
                Some(bytes) => files::replace_durably(&file, &bytes),
                None => files::remove_durably(&file),
            };
            written.with_context(|| format!("cannot write {}", file.display()))
        };
        tokio::task::spawn_blocking(write).await?
    }
}

impl State {
    fn start_epoch(&mut self, login: Option<Login>) -> Option<Login> {
        let next = Self { login: login.map(Arc::new), epoch: self.epoch + 1, ..Self::default() };
        let old = std::mem::replace(self, next);
        old.unsaved.or(old.login.map(Arc::unwrap_or_clone))
    }

    fn note(&mut self, result: &Result<(), Error>) {
        (self.renewal, self.timer) = (None, None);
        self.unused_renewals += 1;
        self.failures = if result.is_ok() { 0 } else { self.failures + 1 };
        let backoff = Duration::from_secs(2u64.saturating_pow(self.failures)).min(MAX_BACKOFF);
        self.retry_at = if result.is_ok() { 0 } else { login::after(backoff) };
    }
}
