//! Which files an event means.

use std::path::Path;

use crate::elf::Image;
use crate::glob::Glob;
use crate::syntax::{Event, Site};

impl Event {
    /// Whether to look for the site in this file. `libc` names `libc.so.6` and `libc-2.31.so`, but not `libcap.so`.
    /// With no module named, an address is the executable's, and any other site can be anywhere.
    pub fn wants_module(&self, path: &Path, image: &Image) -> bool {
        let Some(module) = self.module() else {
            return !matches!(self.site, Site::Address(_)) || image.is_executable();
        };
        let file_name = |path: &Path| path.file_name().map(|name| name.to_string_lossy().into_owned());
        if module.contains('/') {
            // A path to a library is often a link named after its soname, in a directory that is itself a link.
            let module = Path::new(module);
            return path.ends_with(module.strip_prefix(".").unwrap_or(module))
                || image.soname().is_some_and(|soname| Some(soname) == file_name(module));
        }
        let glob = Glob::new(module);
        [file_name(path), image.soname()].iter().flatten().any(|name| {
            let is_version = |rest: &str| rest.starts_with(['.', '-']) && rest[1..].starts_with(char::is_numeric);
            let stops_well = |rest: &str| rest.starts_with(".so") || name.contains(".so") && is_version(rest);
            glob.matches(name) || name.strip_prefix(module).is_some_and(stops_well)
        })
    }
}
