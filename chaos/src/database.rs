//! Where the live records are in etcd's database, so that a flipped bit can be aimed at one.
//!
//! The file is a bbolt B+ tree, which holds old copies of most pages. Its bucket `key` maps each revision to
//! a protobuf `KeyValue`. The file may be damaged, or read while it changes, so nothing in it is trusted.

use std::collections::BTreeMap;
use std::ops::Range;

const PAGE_HEADER: usize = 16;
const ELEMENT: usize = 16;
const BRANCH_PAGE: usize = 1;
const LEAF_PAGE: usize = 2;
/// A tombstone's revision has one byte more.
const REVISION_BYTES: usize = 17;
const MAX_DEPTH: usize = 8;

/// `KeyValue`'s fields, by number from 1.
const FIELDS: [&str; 6] = ["path", "create_revision", "mod_revision", "version", "value", "lease"];

/// The newest revision of one path. The ranges are of the file.
pub struct Record {
    pub path: String,
    /// Its key in the tree, and the `KeyValue` that follows that.
    pub bytes: Range<usize>,
    /// Each by name, with the key in the tree as `revision`.
    pub fields: Vec<(&'static str, Range<usize>)>,
}

struct Element {
    key: Range<usize>,
    value: Range<usize>,
}

/// Oldest first. `None` if the file is not a whole tree.
pub fn live_records(file: &[u8]) -> Option<Vec<Record>> {
    let tree = Tree { file, page_size: number::<4>(file, PAGE_HEADER + 8)? };
    // Of the two meta pages, the one with the later transaction counts.
    let meta = [0, tree.page_size].into_iter().max_by_key(|page| number::<8>(file, page + 64))?;
    let buckets = tree.elements(tree.page(number::<8>(file, meta + 32)?)?, 0)?;
    let bucket = buckets.iter().find(|bucket| &file[bucket.key.clone()] == b"key")?.value.start;
    let root = match number::<8>(file, bucket)? {
        // A small bucket has its one page after its header.
        0 => bucket + 16,
        page => tree.page(page)?,
    };
    let mut newest = BTreeMap::new();
    for (order, Element { key, value }) in tree.elements(root, 0)?.into_iter().enumerate() {
        let mut fields = fields(file, value.clone());
        let Some((_, path)) = fields.iter().find(|(name, _)| *name == "path") else { continue };
        let path = String::from_utf8_lossy(&file[path.clone()]).into_owned();
        if key.len() == REVISION_BYTES {
            fields.push(("revision", key.clone()));
            newest.insert(
                path.clone(),
                (order, Record { path, bytes: key.start..value.end, fields }),
            );
        } else {
            newest.remove(&path);
        }
    }
    let in_order: BTreeMap<_, _> = newest.into_values().collect();
    Some(in_order.into_values().collect())
}

struct Tree<'a> {
    file: &'a [u8],
    page_size: usize,
}

impl Tree<'_> {
    fn page(&self, id: usize) -> Option<usize> {
        id.checked_mul(self.page_size).filter(|offset| *offset < self.file.len())
    }

    /// All that are under the page at this offset, in order.
    fn elements(&self, page: usize, depth: usize) -> Option<Vec<Element>> {
        let (file, mut all) = (self.file, Vec::new());
        let (kind, count) = (number::<2>(file, page + 8)?, number::<2>(file, page + 10)?);
        for at in (0..count).map(|index| page + PAGE_HEADER + index * ELEMENT) {
            match kind {
                BRANCH_PAGE if depth < MAX_DEPTH => {
                    all.extend(self.elements(self.page(number::<8>(file, at + 8)?)?, depth + 1)?);
                }
                LEAF_PAGE => {
                    let key = at + number::<4>(file, at + 4)?;
                    let value = key + number::<4>(file, at + 8)?;
                    let end = value + number::<4>(file, at + 12)?;
                    file.get(key..end)?;
                    all.push(Element { key: key..value, value: value..end });
                }
                _ => return None,
            }
        }
        Some(all)
    }
}

/// The contents of a `KeyValue`'s fields, as far as they can be read.
fn fields(file: &[u8], message: Range<usize>) -> Vec<(&'static str, Range<usize>)> {
    let mut rest = &file[message.clone()];
    let mut next = || {
        // That is prost's public name for reading a varint.
        let tag = prost::decode_length_delimiter(&mut rest).ok()?;
        let mut start = message.end - rest.len();
        let value = prost::decode_length_delimiter(&mut rest).ok()?;
        if tag & 7 == 2 {
            start = message.end - rest.len();
            rest = rest.get(value..)?;
        }
        Some((*FIELDS.get((tag >> 3).checked_sub(1)?)?, start..message.end - rest.len()))
    };
    std::iter::from_fn(&mut next).collect()
}

fn number<const BYTES: usize>(file: &[u8], at: usize) -> Option<usize> {
    let bytes = file.get(at..at.checked_add(BYTES)?)?;
    Some(bytes.iter().rev().fold(0, |number, byte| number << 8 | usize::from(*byte)))
}
