//! perf saves each buffer in chunks, which follow on from each other, overlap, or have lost trace between them. They
//! become pieces that can each be decoded alone, with little copying.

use bytes::Bytes;
use memchr::memmem;
use ptagent_pt::{Config, Packet, Packets};

const PSB: [u8; 16] = [2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82];
const PSBEND_BYTES: usize = 2;
/// A PSB and this many bytes hold a time and an address, and so occur once.
const LANDMARK_BYTES: usize = 48;
/// perf pads a chunk with zeros to a multiple of this.
const ALIGNMENT: u64 = 8;

pub struct Chunk {
    /// Its position in all that was written to the buffer.
    pub offset: u64,
    pub bytes: Bytes,
}

impl Chunk {
    /// Whether it begins where tracing did, so that nothing before it was overwritten.
    pub fn is_first(&self) -> bool {
        self.offset == 0 && self.bytes.starts_with(&PSB)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Piece {
    pub bytes: Bytes,
    /// It begins with the PSB+ with which the last piece ended.
    pub follows_on: bool,
}

/// `chunks` are those of one buffer, in order. In a full recording, tracing stopped at the offsets in `truncated`.
pub fn pieces(chunks: Vec<Chunk>, snapshots: bool, truncated: &[u64]) -> Vec<Piece> {
    let mut streams: Vec<Vec<Bytes>> = Vec::new();
    let mut last_offset = 0;
    for Chunk { offset, mut bytes } in chunks {
        let joined = streams.last_mut().and_then(|stream| stream.last_mut()).and_then(|last| {
            if snapshots {
                let psb = memmem::rfind(last, &PSB)?;
                let landmark =
                    &last[psb..last.len().saturating_sub(ALIGNMENT as usize).clamp(psb, psb + LANDMARK_BYTES)];
                let again = memmem::find(&bytes, landmark).filter(|_| landmark.len() > PSB.len())?;
                bytes = bytes.slice(again..);
                last.truncate(psb);
            } else {
                let length = offset.checked_sub(last_offset).filter(|_| truncated.binary_search(&offset).is_err())?;
                (last.len() as u64).checked_sub(length).filter(|&padding| padding < ALIGNMENT)?;
                last.truncate(length as usize);
            }
            Some(())
        });
        last_offset = offset;
        match streams.last_mut() {
            Some(stream) if joined.is_some() => stream.push(bytes),
            _ => streams.push(vec![bytes]),
        }
    }
    streams.into_iter().flat_map(cut).collect()
}

/// Cuts an unbroken stream at PSBs. Only the bytes from one chunk's last PSB to the next chunk's first are copied.
fn cut(stream: Vec<Bytes>) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut add = |bytes: Bytes| pieces.push(Piece { bytes, follows_on: !pieces.is_empty() });
    if let [only] = &stream[..] {
        add(only.clone());
        return pieces;
    }
    let mut seam = Vec::new();
    for chunk in stream {
        let status = |psb: usize| {
            let end = Packets::new(&Config::default(), &chunk[psb..]).find(|at| at.packet == Packet::PsbEnd)?;
            Some(psb..psb + end.offset + PSBEND_BYTES)
        };
        let (first, last) = (memmem::find(&chunk, &PSB).and_then(status), memmem::rfind(&chunk, &PSB).and_then(status));
        let Some((first, last)) = first.zip(last) else {
            seam.extend_from_slice(&chunk);
            continue;
        };
        if !seam.is_empty() {
            seam.extend_from_slice(&chunk[..first.end]);
            add(seam.into());
        }
        add(chunk.slice(first.start..last.end));
        seam = chunk[last.start..].to_vec();
    }
    add(seam.into());
    pieces
}

/// The bytes from the last PSB on.
pub fn tail(trace: &[u8]) -> &[u8] {
    &trace[memmem::rfind(trace, &PSB).unwrap_or(0)..]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A PSB+ with a time.
    fn status(time: u8) -> Vec<u8> {
        [&PSB[..], &[0x19, time, 2, 0x23, 0, 0, 0, 0, 2, 0x23]].concat()
    }

    /// Each PSB+ is followed by 20 TNT packets.
    fn trace(times: std::ops::Range<u8>) -> Vec<u8> {
        times.flat_map(|time| [status(time), vec![6; 20]].concat()).collect()
    }

    /// The unbroken streams that the pieces make, with the PSB+ that each repeats taken out.
    fn rejoin(pieces: Vec<Piece>) -> Vec<Vec<u8>> {
        let mut streams: Vec<Vec<u8>> = Vec::new();
        for Piece { bytes, follows_on } in pieces {
            let (repeated, rest) = bytes.split_at(status(0).len());
            match streams.last_mut().filter(|_| follows_on) {
                Some(stream) => {
                    assert!(stream.ends_with(repeated));
                    stream.extend(rest);
                }
                None => streams.push(bytes.into()),
            }
        }
        streams
    }

    #[test]
    fn a_full_recording_is_whole_wherever_it_was_chunked() {
        let whole = trace(0..8);
        for size in 1..whole.len() {
            let chunk =
                |(index, bytes): (usize, &[u8])| Chunk { offset: (index * size) as u64, bytes: bytes.to_vec().into() };
            let chunks = whole.chunks(size).enumerate().map(chunk).collect();
            assert_eq!(rejoin(pieces(chunks, false, &[])), [&whole[..]], "in chunks of {size}");
        }
    }

    #[test]
    fn snapshots_are_joined_where_they_overlap() {
        let chunks = [0..4, 2..6, 9..11].map(|times| Chunk { offset: 0, bytes: trace(times).into() });
        assert_eq!(rejoin(pieces(chunks.into(), true, &[])), [trace(0..6), trace(9..11)]);
    }

    #[test]
    fn truncated_trace_is_not_joined() {
        let length = trace(0..2).len() as u64;
        let chunks = [(0, 0..2), (length, 2..4)].map(|(offset, times)| Chunk { offset, bytes: trace(times).into() });
        assert_eq!(rejoin(pieces(chunks.into(), false, &[length])), [trace(0..2), trace(2..4)]);
    }
}
