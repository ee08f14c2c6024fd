//! The framing of perf.data: attributes, features and records, in a file or as written to a pipe.

use bytes::{Buf, Bytes, TryGetError};
use rustc_hash::FxHashMap;

use super::{FILE_HEADER_BYTES, MAGIC, flag, record, sample};

const PIPE_HEADER_BYTES: u64 = 16;
const RECORD_HEADER_BYTES: usize = 8;

/// Why a file cannot be used, as the end of a sentence about it.
#[derive(Debug)]
pub struct Unusable(pub &'static str);

pub const DAMAGED: Unusable =
    Unusable("is damaged or cut short; copy it again, or record it again and let perf finish");

impl From<TryGetError> for Unusable {
    fn from(_: TryGetError) -> Self {
        DAMAGED
    }
}

/// Takes the next `length` bytes.
pub fn take<'a>(bytes: &mut &'a [u8], length: u64) -> Result<&'a [u8], Unusable> {
    bytes.split_off(..length as usize).ok_or(DAMAGED)
}

/// The text before the first NUL.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

#[derive(Clone, Copy)]
pub struct Attr {
    pub pmu: u32,
    pub config: u64,
    /// The fields that end each of its records.
    trailer: u64,
}

/// Who a record is about, where and when. What was not recorded is zero.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub cpu: u32,
}

pub struct Record<'a> {
    pub kind: u32,
    pub misc: u16,
    pub body: &'a [u8],
    /// What follows the record and is not counted in its size.
    pub payload: &'a [u8],
}

#[derive(Default)]
pub struct Container<'a> {
    pub attrs: Vec<Attr>,
    pub features: FxHashMap<u64, &'a [u8]>,
    attr_of_id: FxHashMap<u64, Attr>,
    /// The records not yet read.
    data: &'a [u8],
}

impl<'a> Container<'a> {
    pub fn parse(file: &'a Bytes) -> Result<Self, Unusable> {
        let mut header = file.strip_prefix(MAGIC).ok_or(DAMAGED)?;
        let mut container = Self::default();
        match header.try_get_u64_le()? {
            PIPE_HEADER_BYTES => return Ok(Self { data: header, ..container }),
            FILE_HEADER_BYTES => {}
            _ => return Err(DAMAGED),
        }
        let section = |at: &mut &[u8]| {
            let mut rest = file.get(at.try_get_u64_le()? as usize..).ok_or(DAMAGED)?;
            Ok::<_, Unusable>((take(&mut rest, at.try_get_u64_le()?)?, rest))
        };
        let attr_size = header.try_get_u64_le()?;
        let (mut attrs, _) = section(&mut header)?;
        let mut id_bytes = 0;
        while !attrs.is_empty() {
            let attr = take(&mut attrs, attr_size.checked_sub(16).ok_or(DAMAGED)?)?;
            let (ids, _) = section(&mut attrs)?;
            id_bytes += ids.len();
            if id_bytes > file.len() {
                return Err(DAMAGED);
            }
            container.add_attr(attr, ids)?;
        }
        let (data, mut sections) = section(&mut header)?;
        take(&mut header, 16)?;
        let present = header.try_get_u64_le()?;
        for feature in (0..64).filter(|feature| present >> feature & 1 != 0) {
            container.features.insert(feature, section(&mut sections)?.0);
        }
        Ok(Self { data, ..container })
    }

    fn add_attr(&mut self, mut attr: &[u8], ids: &[u8]) -> Result<(), Unusable> {
        let (pmu, _size) = (attr.try_get_u32_le()?, attr.try_get_u32_le()?);
        let [config, _period, sample_type, _read_format, flags] = words(&mut attr)?;
        let attr = Attr { pmu, config, trailer: if flags & flag::SAMPLE_ID_ALL != 0 { sample_type } else { 0 } };
        self.attrs.push(attr);
        self.attr_of_id.extend(ids.as_chunks().0.iter().map(|&id| (u64::from_le_bytes(id), attr)));
        Ok(())
    }

    /// The next record. Those that stand for the file's header in a pipe are taken in as well.
    pub fn next_record(&mut self) -> Result<Option<Record<'a>>, Unusable> {
        if self.data.is_empty() {
            return Ok(None);
        }
        let (kind, misc) = (self.data.try_get_u32_le()?, self.data.try_get_u16_le()?);
        let size = usize::from(self.data.try_get_u16_le()?).checked_sub(RECORD_HEADER_BYTES).ok_or(DAMAGED)?;
        let body = take(&mut self.data, size as u64)?;
        let mut fields = body;
        let mut payload = 0;
        match kind {
            record::AUXTRACE => payload = fields.try_get_u64_le()?,
            record::TRACING_DATA => payload = fields.try_get_u32_le()?.into(),
            record::FEATURE => drop(self.features.insert(fields.try_get_u64_le()?, fields)),
            record::ATTR => {
                let attr = take(&mut fields, body.get(4..).ok_or(DAMAGED)?.try_get_u32_le()?.into())?;
                self.add_attr(attr, fields)?;
            }
            record::COMPRESSED | record::COMPRESSED2 => return Err(Unusable("is compressed; record it without -z")),
            _ => {}
        }
        Ok(Some(Record { kind, misc, body, payload: take(&mut self.data, payload)? }))
    }

    /// Reads the fields that end a record from the kernel.
    pub fn origin(&self, record: &Record) -> Result<Origin, Unusable> {
        let first = self.attrs.first().ok_or(DAMAGED)?;
        let id = record.body.last_chunk().filter(|_| first.trailer & sample::IDENTIFIER != 0);
        let present = id.and_then(|&id| self.attr_of_id.get(&u64::from_le_bytes(id))).unwrap_or(first).trailer;
        let order = [sample::TID, sample::TIME, sample::ID, sample::STREAM_ID, sample::CPU, sample::IDENTIFIER];
        let mut values = [0; 6];
        let mut body = record.body;
        for (value, _) in values.iter_mut().zip(order).rev().filter(|(_, field)| present & field != 0) {
            let (rest, &word) = body.split_last_chunk().ok_or(DAMAGED)?;
            (body, *value) = (rest, u64::from_le_bytes(word));
        }
        let [task, time, _, _, cpu, _] = values;
        // perf gives the records that it makes up a time of either 0 or -1.
        let time = if time == u64::MAX { 0 } else { time };
        Ok(Origin { pid: task as u32, tid: (task >> 32) as u32, time, cpu: cpu as u32 })
    }

    /// A feature that is one string.
    pub fn text(&self, feature: u64) -> String {
        self.features.get(&feature).and_then(|bytes| bytes.get(4..)).map(text).unwrap_or_default()
    }
}

pub fn words<const N: usize>(bytes: &mut &[u8]) -> Result<[u64; N], Unusable> {
    let mut bytes = take(bytes, 8 * N as u64)?;
    Ok(std::array::from_fn(|_| bytes.get_u64_le()))
}

pub fn halves<const N: usize>(bytes: &mut &[u8]) -> Result<[u32; N], Unusable> {
    let mut bytes = take(bytes, 4 * N as u64)?;
    Ok(std::array::from_fn(|_| bytes.get_u32_le()))
}
