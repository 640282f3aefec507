//! `agentctl chat`: one loop over the keyboard, the conversation's events and a few slow requests.

mod approval;
mod commands;
mod draw;
mod editor;
mod input;
mod keys;
mod link;
mod menu;
mod status;
mod tty;

use std::{
    env,
    io::{self, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use agentd_protocol::{
    entry::{Body, TurnNumber},
    method::{Latest, Report, Steer, Submit, Target},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Context, Result, bail};
use clap::Args;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGWINCH};

use self::{
    approval::Approvals, editor::Editor, input::MenuMode, keys::Decoder, link::Link, menu::Menu, status::Status,
    tty::Tty,
};
use crate::{
    completions::Choice,
    connection::{self, Connection, Lost},
    follow::Update,
    render, setup, terminal,
    verbs::turn::{Destination, Settings, fresh_key},
    view::{self, Line, Look, Screen, Transcript},
};

/// How long the rest of an escape sequence may take to arrive.
const ESCAPE_PAUSE: Duration = Duration::from_millis(30);

/// How often a daemon that has gone away is looked for.
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Arguments {
    /// The first message
    prompt: Vec<String>,
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    settings: Settings,
}

struct Chat<'a> {
    paths: &'a Paths,
    /// As it was at the start, before any upgrade.
    program: PathBuf,
    /// What the next message is sent with.
    next: Submit,
    /// Absent until the conversation exists.
    link: Option<Link>,
    /// The last turn that was sent from here, until it ends.
    own_turn: Option<TurnNumber>,
    reconnect_at: Instant,
    tty: Tty,
    screen: Screen,
    transcript: Transcript,
    editor: Editor,
    has_history: bool,
    menu: Menu,
    menu_mode: MenuMode,
    approvals: Approvals,
    status: Status,
    /// Threads send their results here, and then write to the waker.
    results: mpsc::Sender<Result<Done>>,
    waker: Arc<UnixStream>,
    warns_of_leaving: bool,
    is_leaving: bool,
}

/// The result of a slow request.
enum Done {
    Nothing,
    Choices(menu::Source, Vec<Choice>),
    Tokens { conversation: String, tokens: u64 },
}

pub fn is_possible() -> bool {
    terminal::has_person() && view::is_capable()
}

pub fn run(paths: &Paths, arguments: Arguments) -> Result<()> {
    if !is_possible() {
        bail!(RpcError::invalid("a chat needs a terminal, with TERM set: a script uses `agentctl send`"));
    }
    let mut next = arguments.settings.into_submit()?;
    let link = match arguments.destination.target() {
        Target::Named(name) => match Link::open(paths, &name) {
            Err(error) if is_invalid(&error) => {
                next.target = Target::Named(name);
                None
            }
            opened => Some(opened?),
        },
        Target::Latest => {
            let workspace = next.workspace.clone().or_else(|| next.cwd.clone());
            Some(Link::open(paths, &connection::query(paths, &Latest { workspace })?.conversation)?)
        }
        Target::New | Target::Ephemeral => None,
    };
    if link.is_none() || next.model.is_some() {
        setup::ensure_login(paths, next.model.as_deref())?;
    }

    let ((results, inbox), (waker, woken)) = (mpsc::channel(), UnixStream::pair()?);
    let mut chat = Chat {
        paths,
        program: env::current_exe()?,
        next,
        link: None,
        own_turn: None,
        reconnect_at: Instant::now(),
        tty: Tty::take()?,
        screen: Screen::default(),
        transcript: Transcript::default(),
        editor: Editor::default(),
        has_history: false,
        menu: Menu::default(),
        menu_mode: MenuMode::default(),
        approvals: Approvals::default(),
        status: Status::default(),
        results,
        waker: Arc::new(waker),
        warns_of_leaving: false,
        is_leaving: false,
    };
    match link {
        Some(link) => chat.enter(link)?,
        None => chat.greet(),
    }
    if !arguments.prompt.is_empty() {
        chat.say(arguments.prompt.join(" "))?;
    }
    let served = chat.serve(&woken, &inbox);
    served.and(chat.leave_conversation())
}

impl Chat<'_> {
    fn serve(&mut self, mut woken: &UnixStream, inbox: &mpsc::Receiver<Result<Done>>) -> Result<()> {
        let is_terminated = Arc::new(AtomicBool::new(false));
        for signal in [SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, is_terminated.clone())?;
        }
        // SIGINT comes only while a command has the terminal, and is meant for that.
        for signal in [SIGTERM, SIGHUP, SIGINT, SIGWINCH] {
            signal_hook::low_level::pipe::register(signal, self.waker.try_clone()?)?;
        }
        let (stdin, mut decoder, mut buffer) = (io::stdin(), Decoder::default(), vec![0; 64 << 10]);
        while !self.is_leaving && !is_terminated.load(Ordering::Relaxed) {
            self.attempt(Self::read_events);
            self.draw()?;

            let connection = self.link.as_ref().and_then(|link| link.connection.as_ref());
            let patience = match () {
                () if decoder.may_hold_escape() => Some(ESCAPE_PAUSE),
                () if connection.is_some_and(Connection::has_message) => Some(Duration::ZERO),
                () if self.transcript.running_turn().is_some() => Some(view::TICK),
                () => (self.link.is_some() && connection.is_none()).then_some(RECONNECT_PAUSE),
            };
            // Events must not cut short the wait for the rest of a key.
            let socket = connection.filter(|_| !decoder.may_hold_escape()).map(AsFd::as_fd);
            let ready = connection::wait([stdin.as_fd(), woken.as_fd()].into_iter().chain(socket), patience)?;
            if ready[1] {
                let _ = woken.read(&mut buffer)?;
                inbox.try_iter().for_each(|done| self.attempt(|chat| done.map(|done| chat.take(done))));
            }
            if ready[0] {
                let length = rustix::io::read(&stdin, &mut buffer[..])?;
                self.is_leaving = length == 0;
                decoder.push(&buffer[..length]);
            } else if decoder.may_hold_escape() && !ready[1] {
                self.attempt(|chat| chat.press(decoder.take_escape()));
            }
            while let Some(key) = decoder.next().filter(|_| !self.is_leaving) {
                self.attempt(|chat| chat.press(key));
            }
        }
        Ok(())
    }

    /// An error is shown, and the chat goes on.
    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = work(self) {
            self.transcript.note(Look::RED, &format!("{error:#}"));
        }
    }

    /// Takes what has come, for one frame's time at most.
    fn read_events(&mut self) -> Result<()> {
        let deadline = Instant::now() + view::FRAME;
        while let Some(link) = &mut self.link {
            let received = match &link.connection {
                None => self.reconnect().map(|()| None),
                Some(connection) if !connection.has_message() => break,
                Some(_) if Instant::now() > deadline => return Ok(()),
                Some(_) => link.receive(),
            };
            match received {
                Ok(Some(update)) => self.show(update),
                Ok(None) if self.link.as_ref().is_some_and(|link| link.connection.is_some()) => {}
                Ok(None) => return Ok(()),
                Err(error) if error.is::<Lost>() => self.transcript.reconnected(),
                // It was removed or renamed, or cannot be read.
                Err(error) if error.is::<RpcError>() => {
                    self.link = None;
                    self.leave_conversation()?;
                    bail!("{error:#}\nThe next message starts a new conversation, unless you /attach to another.");
                }
                Err(error) => return Err(error),
            }
        }
        // Only now, since an old question has its answer right behind it.
        if self.approvals.show(&mut self.transcript, self.editor.text()) {
            // The user may be in another window by now.
            terminal::print("\x07")?;
        }
        self.status.refresh(self.paths, &self.next);
        if std::mem::take(&mut self.status.needs_count) {
            let request = Report { conversation: self.name()? };
            self.spawn(move |paths| {
                let report = Connection::open(paths)?.call(&request).ok();
                Ok(report.map_or(Done::Nothing, |report| Done::Tokens {
                    conversation: request.conversation,
                    tokens: report.tokens,
                }))
            });
        }
        Ok(())
    }

    /// A daemon that was stopped between turns is left so until there is a message for it.
    fn reconnect(&mut self) -> Result<()> {
        let Some(link) = self.link.as_mut().filter(|_| Instant::now() >= self.reconnect_at) else { return Ok(()) };
        self.reconnect_at = Instant::now() + RECONNECT_PAUSE;
        let is_wanted = self.transcript.running_turn().is_some() || Connection::open_if_running(self.paths)?.is_some();
        if is_wanted { link.connect(self.paths) } else { Ok(()) }
    }

    fn show(&mut self, update: Update) {
        let entry = match update {
            Update::Delta(delta) => return self.transcript.delta(&delta),
            Update::Entry(entry) => *entry,
        };
        match &entry.body {
            Body::TurnStarted(spec) => self.transcript.message(spec.text.as_deref().unwrap_or("/resume")),
            Body::FilesChanged { paths, count } => {
                let text = format!("{}: /diff shows how, /undo takes it back", render::changed(paths, *count));
                return self.transcript.note(Look::DIM, &text);
            }
            Body::TurnFinished(_) => drop(self.own_turn.take_if(|turn| *turn == entry.turn)),
            _ => {}
        }
        self.status.observe(&entry.body);
        self.approvals.observe(&entry);
        self.transcript.entry(entry);
    }

    /// Steers the running turn, or else starts one.
    fn say(&mut self, text: String) -> Result<()> {
        if let Some(link) = &self.link {
            match Connection::open(self.paths)?.call(&Steer { conversation: link.name.clone(), text: text.clone() }) {
                Err(error) if is_invalid(&error) => {}
                steered => return steered.map(drop),
            }
        }
        self.submit(Some(text))
    }

    fn submit(&mut self, text: Option<String>) -> Result<()> {
        let request = Submit { key: fresh_key(), text, ..self.next.clone() };
        let receipt = match &mut self.link {
            Some(link) => {
                if link.connection.is_none() {
                    link.connect(self.paths)?;
                }
                connection::query(self.paths, &Submit { target: Target::Named(link.name.clone()), ..request })?
            }
            None => {
                let (link, receipt) = Link::create(self.paths, request).map_err(|error| match &self.next.target {
                    // It may be the name that is wrong, which was typed some time ago.
                    Target::Named(name) => error.context(format!("cannot start `{name}`")),
                    _ => error,
                })?;
                self.link = Some(link);
                receipt
            }
        };
        self.own_turn = Some(receipt.turn);
        // They stay with the conversation.
        self.next.equipment.files.clear();
        Ok(())
    }

    fn enter(&mut self, link: Link) -> Result<()> {
        self.leave_conversation()?;
        let earlier = if link.seen > 0 { "  /show prints what came before" } else { "" };
        self.transcript.block([Line::new(Look::BOLD, &link.name).with(Look::DIM, earlier)]);
        self.link = Some(link);
        Ok(())
    }

    fn leave_conversation(&mut self) -> Result<()> {
        let state = if self.transcript.running_turn().is_some() { "The turn goes on. " } else { "" };
        self.transcript.abandon();
        if let Some(Link { name, .. }) = self.link.take() {
            self.transcript.note(Look::DIM, &format!("{state}To come back: agentctl chat -c {name}"));
        }
        (self.next.target, self.own_turn) = (Target::New, None);
        (self.approvals, self.status) = Default::default();
        Ok(self.erase_live_rows()?)
    }

    fn name(&self) -> Result<String> {
        Ok(self.link.as_ref().context("this conversation has no message yet: /attach opens another")?.name.clone())
    }

    fn spawn(&self, request: impl FnOnce(&Paths) -> Result<Done> + Send + 'static) {
        let (paths, results, waker) = (self.paths.clone(), self.results.clone(), self.waker.clone());
        thread::spawn(move || results.send(request(&paths)).is_ok().then(|| (&*waker).write(&[0])));
    }

    fn take(&mut self, done: Done) {
        match done {
            Done::Choices(source, choices) => self.menu.fill(source, choices),
            Done::Tokens { conversation, tokens } if self.name().is_ok_and(|name| name == conversation) => {
                self.status.tokens = Some(tokens);
            }
            Done::Tokens { .. } | Done::Nothing => {}
        }
    }
}

fn is_invalid(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &RpcError| error.code == RpcError::INVALID)
}
