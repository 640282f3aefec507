//! A scripted provider on loopback, as strict as the real ones.
//!
//! It refuses what they would refuse, and fails its test on drop if it ever had to.

mod http;
mod reply;
mod request;
mod rules;
mod yandex;

use std::{
    collections::HashMap,
    io::{BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    panic::{self, AssertUnwindSafe},
    path::Path,
    sync::{Arc, Condvar, Mutex, OnceLock, Weak},
    thread,
};

use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::Value;

pub use self::{
    http::{Http, query_of, visit},
    reply::Reply,
    request::{Api, Message, Request, count_tokens},
};
use crate::PATIENCE;

type Script = dyn Fn(&Request) -> Reply + Send + Sync;
type Front = dyn Fn(&Http) -> Option<Reply> + Send + Sync;

pub struct Mock {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    script: Box<Script>,
    front: OnceLock<Box<Front>>,
    tls: OnceLock<Arc<ServerConfig>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    requests: Vec<Arc<Request>>,
    steps: usize,
    refusals: Vec<String>,
    window: Option<usize>,
    pages: HashMap<String, Value>,
    is_lax: bool,
    is_forgetful: bool,
    /// How many replies had calls, if it misbehaves like Yandex.
    yandex_calls: Option<usize>,
}

impl Mock {
    pub fn start(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = Arc::new(Shared {
            script: Box::new(script),
            front: OnceLock::new(),
            tls: OnceLock::new(),
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let (address, weak) = (listener.local_addr().unwrap(), Arc::downgrade(&shared));
        thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| weak.strong_count() > 0) {
                let weak = weak.clone();
                thread::spawn(move || accept(stream, address, &weak));
            }
        });
        Self { address, shared }
    }

    /// Gives these replies to the steps in order, and then the last one again.
    pub fn replying(replies: impl IntoIterator<Item = Reply>) -> Self {
        let replies: Vec<_> = replies.into_iter().collect();
        Self::start(move |request| match request.is_summary() {
            true => Reply::text("A summary."),
            false => replies[request.step.min(replies.len() - 1)].clone(),
        })
    }

    pub fn answering(text: &str) -> Self {
        Self::replying([Reply::text(text)])
    }

    /// Runs the user's message as a command, and answers with the result that it gets back.
    pub fn obedient() -> Self {
        Self::start(|request| match request.last() {
            Message { role: "tool", text, .. } => Reply::text(text),
            message => Reply::shell(&message.text),
        })
    }

    /// Refuses a request of more o200k tokens than this, and reports true counts.
    pub fn with_window(self, tokens: usize) -> Self {
        self.state().window = Some(tokens);
        self
    }

    /// Answers `GET path` with this.
    pub fn with_page(self, path: &str, json: Value) -> Self {
        self.state().pages.insert(path.to_owned(), json);
        self
    }

    /// Filters a separate developer message, `<shell>` tags and a prefix of 18,000 characters, and leaks
    /// every second call as text with broken quoting. A filtered request is no step.
    pub fn like_yandex(self) -> Self {
        self.state().yandex_calls = Some(0);
        self
    }

    /// Neither checks nor keeps requests, so that a benchmark measures the daemon.
    pub fn lax(self) -> Self {
        self.state().is_lax = true;
        self.forgetful()
    }

    /// Keeps no requests, so that it can serve any number.
    pub fn forgetful(self) -> Self {
        self.state().is_forgetful = true;
        self
    }

    /// Lets `front` see every request first, and answer those that it wants: logins, say. An
    /// assertion that fails in it refuses the request.
    pub fn with_front(self, front: impl Fn(&Http) -> Option<Reply> + Send + Sync + 'static) -> Self {
        assert!(self.shared.front.set(Box::new(front)).is_ok());
        self
    }

    pub fn with_tls(self, certificate: &Path, key: &Path) -> Self {
        let chain = vec![CertificateDer::from_pem_file(certificate).unwrap()];
        let config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_file(key).unwrap());
        self.shared.tls.set(config.unwrap().into()).unwrap();
        self
    }

    pub fn origin(&self) -> String {
        format!("{}://{}", if self.shared.tls.get().is_some() { "https" } else { "http" }, self.address)
    }

    pub fn url(&self) -> String {
        format!("{}/v1", self.origin())
    }

    pub fn provider_table(&self, name: &str, api: Api) -> String {
        // Nothing else tells GigaChat's requests from Chat's.
        let url = if api == Api::Gigachat { format!("{}/gigachat/v1", self.origin()) } else { self.url() };
        format!("[providers.{name}]\napi = \"{}\"\nbase_url = \"{url}\"\n", api.name())
    }

    /// Every request to the model so far, summaries included.
    pub fn requests(&self) -> Vec<Arc<Request>> {
        self.state().requests.clone()
    }

    pub fn steps(&self) -> Vec<Arc<Request>> {
        self.requests().into_iter().filter(|request| !request.is_summary()).collect()
    }

    pub fn summaries(&self) -> Vec<Arc<Request>> {
        self.requests().into_iter().filter(|request| request.is_summary()).collect()
    }

    #[track_caller]
    pub fn last_step(&self) -> Arc<Request> {
        self.steps().pop().unwrap()
    }

    /// Waits until such a request has come.
    #[track_caller]
    pub fn wait_for(&self, is_it: impl Fn(&Request) -> bool) -> Arc<Request> {
        let find = |state: &State| state.requests.iter().find(|request| is_it(request)).cloned();
        let (state, _) =
            self.shared.changed.wait_timeout_while(self.state(), PATIENCE, |state| find(state).is_none()).unwrap();
        let found = find(&state);
        drop(state);
        found.expect("the request never came")
    }

    /// Takes the reasons for which requests were refused, where the test expects some.
    pub fn take_refusals(&self) -> Vec<String> {
        std::mem::take(&mut self.state().refusals)
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.shared.state.lock().unwrap()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        if !thread::panicking() {
            assert_eq!(self.take_refusals(), [""; 0], "the provider had to refuse requests");
        }
    }
}

fn accept(stream: TcpStream, address: SocketAddr, shared: &Weak<Shared>) {
    stream.set_nodelay(true).unwrap();
    match shared.upgrade().and_then(|shared| shared.tls.get().cloned()) {
        Some(tls) => serve(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream), address, shared),
        None => serve(stream, address, shared),
    }
}

fn serve(stream: impl Read + Write, address: SocketAddr, shared: &Weak<Shared>) {
    let mut reader = BufReader::new(stream);
    while let Some(http) = http::read_request(&mut reader)
        && let Some(shared) = shared.upgrade()
    {
        let (mut stream, issuer) = (reader.get_mut(), address.port());
        if let Some(reply) = shared.ask_front(&http) {
            match reply.write(stream, &Request::new(http, Api::Chat), issuer) {
                Ok(()) => continue,
                Err(_) => return,
            }
        }
        let written = match Api::of(&http) {
            Some(api) => {
                let (request, reply) = shared.answer(Request::new(http, api), issuer);
                reply.write(&mut stream, &request, issuer)
            }
            None => match shared.state.lock().unwrap().pages.get(&http.path) {
                Some(page) => http::write_whole(&mut stream, 200, &[], page.to_string().as_bytes()),
                None => http::write_whole(&mut stream, 404, &[], b"{}"),
            },
        };
        if written.is_err() {
            return;
        }
    }
}

impl Shared {
    fn ask_front(&self, http: &Http) -> Option<Reply> {
        let front = self.front.get()?;
        panic::catch_unwind(AssertUnwindSafe(|| front(http))).unwrap_or_else(|panic| {
            let reason = format!(
                "{}: {}",
                http.path,
                panic.downcast_ref::<String>().map_or("an assertion failed", String::as_str)
            );
            self.state.lock().unwrap().refusals.push(reason.clone());
            Some(Reply::error(400, "invalid_request", &reason))
        })
    }

    fn answer(&self, mut request: Request, issuer: u16) -> (Arc<Request>, Reply) {
        let (window, is_lax) = self.state.lock().map(|state| (state.window, state.is_lax)).unwrap();
        if window.is_some() {
            request.tokens = request.count_tokens();
        }
        let is_filtered = self.state.lock().unwrap().yandex_calls.is_some() && yandex::is_filtered(&request);
        let refusal = if is_lax || is_filtered { None } else { rules::check(&request, issuer, window).err() };

        let mut state = self.state.lock().unwrap();
        request.step = state.steps;
        state.steps += usize::from(refusal.is_none() && !is_filtered && !request.is_summary());
        let request = Arc::new(request);
        let kept = (!state.is_forgetful).then(|| request.clone());
        state.requests.extend(kept);
        state.refusals.extend(refusal.iter().map(|refusal| refusal.message.clone()));
        drop(state);
        self.changed.notify_all();

        let mut reply = match refusal {
            Some(refusal) => Reply::error(refusal.status, refusal.code, &refusal.message),
            None if is_filtered => Reply::text(yandex::REFUSAL).filtered(),
            None => (self.script)(&request),
        };
        if let Some(calls) = self.state.lock().unwrap().yandex_calls.as_mut().filter(|_| reply.has_calls()) {
            *calls += 1;
            reply = if *calls % 2 == 0 { reply.leaking(*calls % 4 == 0) } else { reply };
        }
        (request, reply)
    }
}

/// Holds a reply back until the test opens it.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<bool>, Condvar)>);

impl Gate {
    pub fn open(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }

    pub fn wait(&self) {
        drop(self.0.1.wait_timeout_while(self.0.0.lock().unwrap(), 2 * PATIENCE, |is_open| !*is_open));
    }
}
