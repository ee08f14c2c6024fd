use std::io::{self, Seek, Write};

use prost::Message;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::{Error, FORMAT_VERSION, MANIFEST_MEMBER, RECORDS_MEMBER, SHARED_DIRECTORY, Snapshot, VERSION_MEMBER};

impl Snapshot {
    /// Writes the snapshot with the blobs that are inside it. Those in the shared directory are only referred to.
    pub fn write(&self, out: impl Write + Seek) -> io::Result<()> {
        let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).unix_permissions(0o600);
        let compressed = stored.compression_method(CompressionMethod::Zstd).compression_level(Some(1));
        let mut zip = ZipWriter::new(out);
        let mut add = |name: &str, options: SimpleFileOptions, bytes: &[u8]| {
            zip.start_file(name, options.large_file(bytes.len() > i32::MAX as usize))?;
            zip.write_all(bytes)
        };
        add(VERSION_MEMBER, stored, FORMAT_VERSION.to_string().as_bytes())?;
        add(MANIFEST_MEMBER, stored, &serde_json::to_vec(&self.manifest)?)?;
        add(RECORDS_MEMBER, compressed, &self.records.encode_to_vec())?;
        for (id, bytes) in &self.blobs.inside {
            add(&format!("{SHARED_DIRECTORY}/{id}"), compressed, bytes)?;
        }
        zip.finish()?.flush()
    }

    /// Takes in every shared blob that the snapshot refers to, so that it is written as a file that stands alone.
    pub fn bundle(&mut self) -> Result<(), Error> {
        for id in self.manifest.files() {
            let bytes = self.blobs.bytes(id)?;
            self.blobs.inside.insert(id, bytes);
        }
        Ok(())
    }
}
