//! One open session: the editor's prompts go to the conversation, and its events to the editor.

use std::{
    collections::BTreeMap,
    io::{self, PipeReader, PipeWriter},
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    thread::{self, Thread},
    time::Duration,
};

use agentd_protocol::{
    entry::{Body, Entry, Outcome, Reply, Seq, Status, TurnNumber},
    equipment::InputFile,
    method::{Approve, Cancel, ListModels, ListSkills, SkillInfo, Submit, Target, WindowOf},
    paths::Paths,
    rpc::{RpcError, status_of},
};
use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};

use super::{
    commands,
    editor::{self, Abilities},
    follower,
    options::{self, Options},
    prompt::Place,
    questions::Questions,
    updates::Updates,
};
use crate::{
    connection,
    verbs::turn::{Settings, fresh_key},
};

/// A question outlives a restart of the editor or the daemon by this long.
const APPROVAL_WAIT_SECS: u64 = 10;

/// A session opens without the providers' models if they take longer, and gets them in an update.
const MODELS_WAIT: Duration = Duration::from_millis(500);

/// Dropping it closes the session.
pub struct Handle {
    pub shared: Shared,
    /// The follower sees its other end close.
    _open: PipeWriter,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Session>>);

pub struct Session {
    pub paths: Paths,
    place: Place,
    pub updates: Updates,
    /// The last entry that was taken.
    pub seen: Seq,
    pub running: Option<TurnNumber>,
    /// The editor's own turns that have not finished.
    prompts: BTreeMap<TurnNumber, Prompted>,
    options: Options,
    questions: Questions,
    skills: Vec<SkillInfo>,
    /// By the last reply and its request.
    used_tokens: Option<u64>,
    /// The request that opens the session, until the history has been read.
    opening: Option<(Value, Seq)>,
    follower: Follower,
}

/// What a conversation holds when the editor joins it.
pub struct History {
    pub last: Seq,
    pub is_shown: bool,
}

struct Prompted {
    id: Value,
    submit: Submit,
    is_cancelled: bool,
}

enum Follower {
    /// Until the conversation exists.
    Waiting(PipeReader),
    Running(Thread),
    Gone,
}

impl Handle {
    /// Responds to the request `id` once the session is ready.
    pub fn open(
        paths: &Paths,
        abilities: Abilities,
        name: &str,
        place: Place,
        options: Options,
        id: &Value,
        history: Option<History>,
    ) -> Result<Self> {
        let (closing, open) = io::pipe()?;
        let skills = connection::query(paths, &ListSkills { workspace: Some(place.cwd.clone()) })?.skills;
        let shared = Shared(Arc::new(Mutex::new(Session {
            paths: paths.clone(),
            updates: Updates::new(name, abilities, place.cwd.clone()),
            place,
            seen: 0,
            running: None,
            prompts: BTreeMap::new(),
            options,
            questions: Questions::default(),
            skills,
            used_tokens: None,
            opening: Some((id.clone(), history.as_ref().map_or(0, |history| history.last))),
            follower: Follower::Waiting(closing),
        })));
        shared.find_models(paths.clone());
        let mut session = shared.lock();
        match history {
            Some(History { is_shown, .. }) => {
                session.updates.is_muted = !is_shown;
                // Only the last turn can have a question or a call open.
                session.follow(&shared, is_shown.then_some(1));
            }
            None => session.finish_opening(),
        }
        drop(session);
        Ok(Self { shared, _open: open })
    }

    pub fn lock(&self) -> MutexGuard<'_, Session> {
        self.shared.lock()
    }

    /// Responds to the request `id` when the turn ends. Without a text, the last turn is resumed.
    pub fn submit(&self, id: &Value, text: Option<String>, files: Vec<InputFile>) -> Result<()> {
        // Held throughout, so that the follower knows the turn for ours when it sees it.
        let mut session = self.lock();
        if session.is_closed() {
            bail!("the conversation `{}` is no longer followed: load it again, or start another", session.name());
        }
        let (target, cwd) = (Target::Named(session.name()), Some(session.place.cwd.clone()));
        let mut submit = Submit { key: fresh_key(), target, text, cwd, ..Settings::default().into_submit()? };
        submit.permits.wait_secs = Some(APPROVAL_WAIT_SECS);
        (submit.equipment.files, submit.equipment.mcp_servers) = (files, session.place.servers());
        let command = submit.text.as_deref().and_then(|text| text.split_whitespace().next()?.strip_prefix('/'));
        let skills = session.skills.iter().filter(|skill| Some(&*skill.name) == command);
        submit.equipment.skills = skills.map(|skill| skill.name.clone()).collect();
        session.options.apply_to(&mut submit);
        let receipt = connection::query(&session.paths, &submit)?;
        if let Some(title) =
            submit.text.as_ref().filter(|_| receipt.turn == 1).and_then(|text| text.trim().lines().next())
        {
            session.updates.send("session_info_update", json!({"title": title[..title.floor_char_boundary(100)]}));
        }
        session.prompts.insert(receipt.turn, Prompted { id: id.clone(), submit, is_cancelled: false });
        session.follow(&self.shared, Some(1));
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.lock().close(&anyhow!("the session was closed, and its turn goes on without it"));
    }
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Session> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find_models(&self, paths: Paths) {
        let (shared, (working, done)) = (self.clone(), mpsc::channel::<()>());
        thread::spawn(move || {
            let request = ListModels { provider: None, env: connection::environment() };
            let models = connection::query(&paths, &request).unwrap_or_default().models;
            let mut session = shared.lock();
            session.options.models = models.iter().map(|model| format!("{}/{}", model.provider, model.name)).collect();
            session.announce_options();
            drop(working);
        });
        let _ = done.recv_timeout(MODELS_WAIT);
    }
}

impl Session {
    pub fn name(&self) -> String {
        self.updates.session.clone()
    }

    pub fn is_new(&self) -> bool {
        matches!(self.follower, Follower::Waiting(_))
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.follower, Follower::Gone)
    }

    pub fn unfinished_submits(&self) -> Vec<Submit> {
        self.prompts.values().map(|prompt| prompt.submit.clone()).collect()
    }

    pub fn take_entry(&mut self, entry: &Entry) {
        self.updates.entry(entry, self.prompts.contains_key(&entry.turn));
        self.questions.observe(entry, &self.updates);
        match &entry.body {
            Body::TurnStarted(spec) => {
                self.running = Some(entry.turn);
                if mem::replace(&mut self.options.model, spec.model.clone()) != spec.model {
                    self.announce_options();
                }
            }
            Body::Reply(Reply { usage: Some(usage), .. }) => {
                self.used_tokens = Some(usage.input_tokens.saturating_add(usage.output_tokens));
                self.announce_usage();
            }
            Body::TurnFinished(outcome) => {
                self.running.take_if(|turn| *turn == entry.turn);
                self.prompts.remove(&entry.turn).inspect(|prompt| prompt.respond(stop_reason(outcome)));
            }
            _ => {}
        }
        if self.opening.as_ref().is_none_or(|(_, last)| self.seen >= *last) {
            self.finish_opening();
            self.questions.ask(&self.updates);
        }
    }

    /// Takes the editor's response to a request, if that was one of this session's.
    pub fn take_answer(&mut self, id: &Value, outcome: &Value) {
        if let Some((request, answer)) = self.questions.take_answer(id, outcome, &self.updates) {
            match connection::query(&self.paths, &Approve { conversation: self.name(), request, answer }) {
                // Another client or a cancel was first, which the editor is about to see.
                Err(error) if status_of(error.chain()) == Status::Invalid => {}
                answered => self.tell(answered),
            }
        }
    }

    /// Cancels the prompt with this id, or all of them. Other clients' turns go on.
    pub fn cancel(&mut self, id: Option<&Value>) {
        let mut turns = Vec::new();
        for (turn, prompt) in self.prompts.iter_mut().filter(|(_, prompt)| id.is_none_or(|id| *id == prompt.id)) {
            prompt.is_cancelled = true;
            turns.push(*turn);
        }
        // The last first, so that none that is queued gets to start.
        for turn in turns.into_iter().rev() {
            self.tell(connection::query(&self.paths, &Cancel { conversation: self.name(), turn: Some(turn) }));
        }
    }

    /// Returns all the options.
    pub fn choose(&mut self, option: &str, value: String) -> Result<Value> {
        self.options.choose(option, value)?;
        if option == options::SANDBOX {
            self.updates.send("current_mode_update", json!({"currentModeId": self.options.sandbox}));
        }
        self.announce_options();
        Ok(self.options.describe())
    }

    /// Fails the requests that wait for events, since none will come.
    pub fn close(&mut self, error: &anyhow::Error) {
        let error = || anyhow!("{error:#}");
        self.opening.take().inspect(|(id, _)| editor::respond(id, Err(error())));
        mem::take(&mut self.prompts).values().for_each(|prompt| prompt.respond(Err(error())));
        self.updates.is_muted = true;
        self.follower = Follower::Gone;
    }

    fn follow(&mut self, shared: &Shared, from: Option<Seq>) {
        self.follower = match mem::replace(&mut self.follower, Follower::Gone) {
            Follower::Waiting(closing) => Follower::Running(follower::spawn(shared.clone(), from, closing)),
            other => other,
        };
        // It may be waiting for a daemon, which there now is.
        if let Follower::Running(thread) = &self.follower {
            thread.unpark();
        }
    }

    fn finish_opening(&mut self) {
        let Some((id, last)) = self.opening.take() else { return };
        let mut result = json!({"modes": self.options.describe_modes(), "configOptions": self.options.describe()});
        if last == 0 {
            result["sessionId"] = self.name().into();
        }
        editor::respond(&id, Ok(result));
        self.updates.is_muted = false;
        self.updates.send("available_commands_update", commands::describe(&self.skills));
        self.announce_usage();
    }

    fn announce_usage(&self) {
        if let (None, Some(used)) = (&self.opening, self.used_tokens)
            && let Ok(window) = connection::query(&self.paths, &WindowOf { model: Some(self.options.model.clone()) })
        {
            self.updates.send("usage_update", json!({"used": used, "size": window.tokens}));
        }
    }

    fn announce_options(&self) {
        if self.opening.is_none() {
            self.updates.send("config_option_update", json!({"configOptions": self.options.describe()}));
        }
    }

    /// A notification and a response have no response to carry an error.
    fn tell<T>(&self, result: Result<T>) {
        if let Err(error) = result {
            self.updates.warn(&format!("{error:#}"));
        }
    }
}

impl Prompted {
    fn respond(&self, reason: Result<&str>) {
        let reason = if self.is_cancelled { Ok("cancelled") } else { reason };
        editor::respond(&self.id, reason.map(|reason| json!({"stopReason": reason})));
    }
}

fn stop_reason(outcome: &Outcome) -> Result<&'static str> {
    let problem = outcome.error.clone().unwrap_or_else(|| outcome.status.to_string());
    Ok(match outcome.status {
        Status::Completed => "end_turn",
        Status::Cancelled => "cancelled",
        Status::OutputLimit => "max_tokens",
        Status::StepLimit => "max_turn_requests",
        Status::ContentFilter => "refusal",
        Status::LoginNeeded => bail!(RpcError::login_needed(problem)),
        _ => bail!(problem),
    })
}
