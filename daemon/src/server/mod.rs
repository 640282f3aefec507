//! The daemon's life: it takes the lock, serves the socket, and stops in good order.

mod connection;
mod dispatch;
mod instance;
mod logging;
mod memory;
mod socket;

use std::{io::Write, sync::Arc, time::Duration};

use agentd_protocol::paths::Paths;
use anyhow::Result;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

pub use self::instance::Launch;
use self::{
    dispatch::Api,
    instance::{Inherited, Instance},
    socket::Socket,
};
use crate::{
    config::Config,
    conversation::{Registry, Services},
    files,
    gateway::Gateway,
    provider::Models,
    sandbox::Folders,
    store::{self, Store},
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
    let inherited = Inherited::take()?;
    let launch = if inherited.socket.is_some() { Launch::Activated } else { launch };
    let Some(instance) = Instance::claim(&paths, launch)? else { return Ok(()) };
    // systemd has nobody to tell, so there each request reports a mistake in the config.
    if launch != Launch::Activated {
        Config::load(&paths)?;
    }
    logging::start(&paths, launch)?;
    memory::use_one_heap();
    // The daemon mostly waits, and each further thread costs memory.
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let served = runtime.block_on(serve(&paths, &instance, inherited));
    if let Err(error) = &served {
        tracing::error!("{error:#}");
    }
    // The lock must outlast sled's own, which goes only with the process.
    std::mem::forget((runtime, instance));
    served
}

/// Replaces a damaged store with what can be read of it, and says what that was.
pub fn repair_store() -> Result<()> {
    let paths = Paths::from_env()?;
    let _instance = Instance::claim(&paths, Launch::Foreground)?;
    let repaired = store::repair(&paths.state_dir.join("store"))?;
    // It may know of entries that are gone, and is built again when it is needed.
    files::remove_tree(&paths.state_dir.join("index"))?;
    Ok(writeln!(std::io::stdout(), "{repaired}")?)
}

async fn serve(paths: &Paths, instance: &Instance, inherited: Inherited) -> Result<()> {
    let mut signals =
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];
    let store = Store::open(&paths.state_dir.join("store"))?;
    let services = Arc::new(Services::new(paths, Arc::new(Models::new(paths))));
    if let Err(error) = Folders::remove_ephemeral(paths) {
        tracing::warn!("cannot delete the folders of ephemeral conversations: {error}");
    }
    let registry = Arc::new(Registry::new(store.clone(), services.clone())?);
    let mut socket = Socket::open(paths, inherited.socket)?;
    registry.recover(instance.allow_resuming()?)?;
    tokio::spawn(memory::trim_when_quiet(services.clone()));
    tokio::spawn(remove_idle_scratch(paths.clone(), registry.clone()));
    let gateway = Gateway::start(&services, &registry, inherited.gateway);
    instance.announce_ready()?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "listening on {}", paths.socket().display());

    let api = Arc::new(Api::new(registry, &services, store.clone(), gateway.clone()));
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
    let _ = timeout(FAREWELL, async { tokio::join!(connections.wait(), gateway.close()) }).await;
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
