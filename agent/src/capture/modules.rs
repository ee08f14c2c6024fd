//! Lists a snapshot's modules, and stores those that its records refer to.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use ptagent_snapshot::{self as snapshot, Blobs, Module, ModuleKind};
use rustc_hash::FxHashMap;

use crate::target::files::{Contents, FileId};
use crate::target::process::{Backing, FOREVER, Mapping, Process};

const MAX_GENERATED_BYTES: usize = 256 << 20;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    File(FileId),
    Unreadable(PathBuf),
    Vdso,
    Uprobes,
    Anonymous,
}

#[derive(Default)]
pub struct Modules {
    indices: FxHashMap<Key, usize>,
    /// With whether its contents are needed.
    list: Vec<(Backing, bool)>,
    /// By process and address: the module for a mapping of generated code that has been copied, and its bytes.
    generated: FxHashMap<(u32, u64), (usize, Bytes)>,
}

impl Modules {
    fn index(&mut self, backing: &Backing) -> usize {
        let key = match backing {
            Backing::File(file) => Key::File(file.id),
            Backing::Unreadable(path) => Key::Unreadable(path.clone()),
            Backing::Vdso => Key::Vdso,
            Backing::Uprobes => Key::Uprobes,
            Backing::Anonymous => Key::Anonymous,
        };
        *self.indices.entry(key).or_insert_with(|| {
            self.list.push((backing.clone(), false));
            self.list.len() - 1
        })
    }

    pub fn need(&mut self, mapping: Option<&Mapping>) {
        if let Some(index) = mapping.map(|mapping| self.index(&mapping.backing)) {
            self.list[index].1 = true;
        }
    }

    /// For a trace, which may have run any of the process's code. Generated code is copied as it is now.
    pub fn need_all(&mut self, process: &Process) {
        process.mappings.iter().for_each(|mapping| self.need(Some(mapping)));
        for mapping in process.current_mappings().filter(|mapping| matches!(mapping.backing, Backing::Anonymous)) {
            let room = MAX_GENERATED_BYTES - self.generated.values().map(|(_, bytes)| bytes.len()).sum::<usize>();
            if let Some(bytes) = process.read_generated_code(mapping, room) {
                self.generated.insert((process.pid, mapping.addresses.start), (self.list.len(), bytes.into()));
                self.list.push((Backing::Anonymous, true));
            }
        }
    }

    pub fn describe(&mut self, process: &Process) -> snapshot::Process {
        let mapping = |Mapping { addresses, offset, backing, lifetime }: &Mapping| snapshot::Mapping {
            addresses: addresses.clone(),
            offset: *offset,
            module: match self.generated.get(&(process.pid, addresses.start)) {
                Some(&(module, _)) if lifetime.end == FOREVER && matches!(backing, Backing::Anonymous) => module,
                _ => self.index(backing),
            },
            lifetime: lifetime.clone(),
        };
        snapshot::Process {
            pid: process.pid,
            name: process.name.clone(),
            threads: process.threads.iter().map(|(&tid, it)| snapshot::Thread { tid, name: it.name.clone() }).collect(),
            mappings: process.mappings.iter().map(mapping).collect(),
        }
    }

    pub fn store(
        self,
        directory: &Path,
        vdso: Option<&Contents>,
        probes: &FxHashMap<FileId, Vec<u64>>,
        blobs: &mut Blobs,
    ) -> std::io::Result<Vec<Module>> {
        let share =
            |contents: &Contents| snapshot::share(directory, contents.id(), &contents.bytes).map(|()| contents.id());
        let named = |path: &str, kind| Module { path: path.into(), kind, ..Module::default() };
        let module = |(backing, needed): (Backing, bool)| {
            Ok(match backing {
                // Anything but a program or library may be the target's data, mapped with the right to execute.
                Backing::File(file) if file.links.is_none() => {
                    named(&file.path.to_string_lossy(), ModuleKind::Anonymous)
                }
                Backing::File(file) => Module {
                    build_id: file.links.as_ref().and_then(|links| links.build_id.as_ref()).map(hex::encode),
                    contents: needed.then(|| share(&file.contents)).transpose()?,
                    debug: needed.then(|| file.debug()).flatten().map(share).transpose()?,
                    probes: probes.get(&file.id).cloned().unwrap_or_default(),
                    ..named(&file.path.to_string_lossy(), ModuleKind::Elf)
                },
                Backing::Unreadable(path) => named(&path.to_string_lossy(), ModuleKind::Elf),
                Backing::Vdso => Module {
                    contents: vdso.filter(|_| needed).map(|vdso| blobs.insert(vdso.bytes.clone())),
                    ..named("[vdso]", ModuleKind::Elf)
                },
                Backing::Uprobes => named("[uprobes]", ModuleKind::Uprobes),
                Backing::Anonymous => named("[anonymous]", ModuleKind::Anonymous),
            })
        };
        let mut modules = self.list.into_iter().map(module).collect::<std::io::Result<Vec<_>>>()?;
        for (module, bytes) in self.generated.into_values() {
            modules[module].contents = Some(blobs.insert(bytes));
        }
        Ok(modules)
    }
}
