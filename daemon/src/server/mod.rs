//! The daemon's life: it takes the lock, serves the socket, and stops in good order.

mod connection;
mod dispatch;
mod instance;
mod logging;
mod memory;
mod socket;

use std::{sync::Arc, time::Duration};

use agentd_protocol::paths::Paths;
use anyhow::Result;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

pub use self::instance::Launch;
use self::{dispatch::Api, instance::Instance, socket::Socket};
use crate::{
    config::Config,
    conversation::{Registry, Services},
    provider::Models,
    sandbox::Folders,
    store::Store,
};

/// For commands to die, and turns to log their endings.
const STOP_GRACE: Duration = Duration::from_secs(10);

/// For running steps to finish before a restart.
const RESTART_GRACE: Duration = Duration::from_secs(30);

/// For clients to read their last events.
const FAREWELL: Duration = Duration::from_secs(1);

/// Runs the daemon, or returns at once if another one serves these paths.
pub fn run(launch: Launch) -> Result<()> {
    let paths = Paths::from_env()?;
    let Some(instance) = Instance::claim(&paths, launch)? else { return Ok(()) };
    Config::load(&paths)?;
    logging::start(&paths, launch)?;
    // The daemon mostly waits, and each further thread costs memory.
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let served = runtime.block_on(serve(&paths, &instance));
    if let Err(error) = &served {
        tracing::error!("{error:#}");
    }
    // The lock must outlast sled's own, which goes only with the process.
    std::mem::forget((runtime, instance));
    served
}

async fn serve(paths: &Paths, instance: &Instance) -> Result<()> {
    let mut signals =
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];
    let store = Store::open(&paths.state_dir.join("store"))?;
    let services = Arc::new(Services::new(paths, Arc::new(Models::new(paths))));
    if let Err(error) = Folders::remove_ephemeral(paths) {
        tracing::warn!("cannot delete the folders of ephemeral conversations: {error}");
    }
    let registry = Arc::new(Registry::new(store.clone(), services.clone())?);
    let mut socket = Socket::bind(paths)?;
    registry.recover(instance.allow_resuming()?)?;
    tokio::spawn(memory::trim_when_quiet(services.clone()));
    tokio::spawn(remove_idle_scratch(paths.clone(), registry.clone()));
    instance.announce_ready()?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "listening on {}", paths.socket().display());

    let api = Arc::new(Api::new(registry, &services, store.clone()));
    let connections = TaskTracker::new();
    let restart = async {
        services.suspend.cancelled().await;
        services.workers.close();
        let _ = timeout(RESTART_GRACE, services.workers.wait()).await;
    };
    let accept = async {
        while let Some(stream) = socket.accept(instance).await {
            connections.spawn(connection::serve(stream, api.clone()));
        }
    };
    let signalled = futures_util::future::select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv())));
    let is_restart = tokio::select! {
        () = restart => true,
        () = accept => false,
        () = services.stop.cancelled() => false,
        _ = signalled => false,
        _ = store.failure() => false,
    };

    drop(socket);
    if !is_restart {
        instance.forbid_resuming();
        services.stop.cancel();
        services.workers.close();
        let _ = timeout(STOP_GRACE, services.workers.wait()).await;
    }
    let _ = timeout(STOP_GRACE, services.models.logins.close()).await;
    let flushed = store.flush().await;
    api.closing.cancel();
    connections.close();
    let _ = timeout(FAREWELL, connections.wait()).await;
    tracing::info!("stopped");
    // Dropping sled after a failed write panics.
    std::mem::forget(store);
    flushed
}

async fn remove_idle_scratch(paths: Paths, registry: Arc<Registry>) {
    loop {
        let (paths, registry) = (paths.clone(), registry.clone());
        if let Ok(Err(error)) =
            tokio::task::spawn_blocking(move || Folders::remove_idle_scratch(&paths, |id| registry.is_open(id))).await
        {
            tracing::warn!("cannot delete idle scratch folders: {error}");
        }
        sleep(Duration::from_secs(24 * 60 * 60)).await;
    }
}
