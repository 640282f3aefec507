//! Gives freed memory back to the system, which glibc does not do by itself.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use crate::conversation::Services;

/// Trimming walks the whole heap, so a busy daemon does it no more often than this.
const INTERVAL: Duration = Duration::from_secs(1);

/// glibc would give each thread a heap of its own, and each heap stays as large as it has ever been.
#[allow(unsafe_code)]
pub fn use_one_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only sets a limit, and no other thread runs yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

pub async fn trim_when_quiet(services: Arc<Services>) {
    loop {
        services.released.notified().await;
        sleep(INTERVAL).await;
        trim();
    }
}

#[allow(unsafe_code)]
fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it has no preconditions, and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
