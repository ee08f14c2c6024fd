//! Source lines.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use gimli::{ColumnType, FileEntry, LineProgramHeader};
use rustc_hash::FxHashMap;

use super::{Dwarf, Slice, Unit};

/// Where the code of a statement begins.
pub(crate) struct Statement {
    pub line: u64,
    pub address: u64,
    column: ColumnType,
    /// The compiler recommends stopping here. It may mark no such place for a line that has code.
    is_marked: bool,
}

impl<'a> Dwarf<'a> {
    /// The statements of the files whose paths end with `file`.
    pub fn statements(&self, file: &str) -> Vec<Statement> {
        let (wanted, mut statements) = (tidy(Path::new(file)), Vec::new());
        for unit in self.units() {
            let Some(program) = unit.line_program.clone() else { continue };
            let header = program.header();
            let is_wanted = |entry| {
                let is_named =
                    |name: Slice| wanted.file_name().is_some_and(|wanted| name.ends_with(wanted.as_encoded_bytes()));
                self.reader.attr_string(&unit, FileEntry::path_name(entry)).is_ok_and(is_named)
                    && self.path(&unit, header, entry).ends_with(&wanted)
            };
            let files: Vec<_> = (0..=header.file_names().len() as u64)
                .filter(|&index| header.file(index).is_some_and(is_wanted))
                .collect();
            let (mut rows, mut discarded) = (program.rows(), None);
            while !files.is_empty()
                && let Ok(Some((_, row))) = rows.next_row()
            {
                // A linker moves the code that it discards to address zero.
                let is_discarded = *discarded.get_or_insert(row.address() <= 1);
                if row.end_sequence() {
                    discarded = None;
                } else if let Some(line) = row.line().filter(|_| !is_discarded && files.contains(&row.file_index())) {
                    statements.push(Statement {
                        line: line.get(),
                        address: row.address(),
                        column: row.column(),
                        is_marked: row.is_stmt(),
                    });
                }
            }
        }
        statements
    }

    /// In each function and inlined copy, where the line's first statement begins. An optimiser can have copied that.
    pub fn line_addresses(&self, file: &str, line: u64) -> BTreeSet<u64> {
        let mut statements = self.statements(file);
        statements.retain(|statement| statement.line == line);
        if statements.iter().any(|statement| statement.is_marked) {
            statements.retain(|statement| statement.is_marked);
        }
        statements.sort_by_key(|statement| statement.address);
        let mut first_columns = FxHashMap::default();
        let firsts = statements.into_iter().filter(|statement| {
            let scope = self.functions_at(statement.address).map(|(_, innermost)| innermost.id());
            let is_first = !first_columns.contains_key(&scope);
            let first_column = *first_columns.entry(scope).or_insert(statement.column);
            is_first || statement.is_marked && first_column == statement.column
        });
        firsts.map(|statement| statement.address).collect()
    }

    /// The names of all source files, without their directories.
    pub fn file_names(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for unit in self.units() {
            for entry in unit.line_program.iter().flat_map(|program| program.header().file_names()) {
                let path = self.reader.attr_string(&unit, entry.path_name()).map(|path| path.to_string_lossy());
                names.extend(path.iter().filter_map(|path| path.rsplit('/').next()).map(str::to_owned));
            }
        }
        names
    }

    fn path(&self, unit: &Unit<'a>, header: &LineProgramHeader<Slice<'a>>, entry: &FileEntry<Slice<'a>>) -> PathBuf {
        let own =
            [entry.directory(header), Some(entry.path_name())].map(|part| self.reader.attr_string(unit, part?).ok());
        let parts = [unit.comp_dir].into_iter().chain(own).flatten();
        tidy(&parts.map(|part| part.to_string_lossy().into_owned()).collect::<PathBuf>())
    }
}

/// Works out each `.` and `..`.
fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(tidy.pop()),
            name => tidy.push(name),
        }
    }
    tidy
}
