//! Gets aya's loader without the kernel's BTF. aya parses all of that as a loader is made, which takes a quarter of the
//! time to arm, and has no way to be told not to. Our object has no relocations that need it.

use std::sync::Mutex;

use aya::EbpfLoader;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

static SPARE: Mutex<Option<EbpfLoader<'static>>> = Mutex::new(None);

/// Makes a loader while no file can be opened. That holds for the whole process, so there must be no other thread yet.
pub fn prepare() {
    let limit = getrlimit(Resource::Nofile);
    if setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).is_ok() {
        *SPARE.lock().expect("no holder panics") = Some(EbpfLoader::new());
        setrlimit(Resource::Nofile, limit).expect("a soft limit can always be put back");
    }
}

/// Only the first is quick to get.
pub fn take<'a>() -> EbpfLoader<'a> {
    SPARE.lock().expect("no holder panics").take().unwrap_or_default()
}
