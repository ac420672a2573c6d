//! Converts values between their Rust form and `pmix_value_t`.
//!
//! The strings and arrays in a value that goes to libpmix are allocated with `malloc`, as libpmix's
//! own are: it may take ownership of one, and leave a null pointer in its place.

use std::ffi::{CStr, c_char, c_void};
use std::{ptr, slice};

use bytes::Bytes;

use super::abi;
use super::abi::*;
use rankrun_pmi::{Info, Value};

/// A namespace and a rank.
pub(in crate::pmix) type ProcName = (String, u32);

/// The size of a PMIx type that is stored in the value itself. `None` for any other type.
fn scalar_size(kind: u16) -> Option<usize> {
    Some(match kind {
        PMIX_UNDEF => 0,
        PMIX_BOOL | PMIX_BYTE | PMIX_INT8 | PMIX_UINT8 | PMIX_PERSIST | PMIX_DATA_RANGE => 1,
        PMIX_INT16 | PMIX_UINT16 => 2,
        PMIX_PID | PMIX_INT | PMIX_INT32 | PMIX_UINT | PMIX_UINT32 | PMIX_FLOAT => 4,
        PMIX_STATUS | PMIX_PROC_RANK => 4,
        PMIX_INT64 | PMIX_UINT64 | PMIX_DOUBLE | PMIX_DEVTYPE => 8,
        PMIX_SIZE => size_of::<usize>(),
        _ => return None,
    })
}

/// A scalar of the PMIx type `kind`, from at most 8 bytes in native order.
pub(in crate::pmix) fn scalar_value(kind: u16, native: &[u8]) -> Value {
    let mut bytes = [0; 8];
    bytes[..native.len()].copy_from_slice(native);
    Value::Scalar(kind, bytes)
}

/// The number in a value of any integer type. `None` if it is negative, or of another type.
pub(in crate::pmix) fn unsigned(value: &Value) -> Option<u64> {
    let &Value::Scalar(kind, bytes) = value else {
        return None;
    };
    match kind {
        PMIX_INT | PMIX_INT32 | PMIX_UINT | PMIX_UINT32 => {
            i32::from_ne_bytes(*bytes.first_chunk()?).try_into().ok()
        }
        PMIX_INT16 | PMIX_UINT16 => i16::from_ne_bytes(*bytes.first_chunk()?).try_into().ok(),
        PMIX_INT64 | PMIX_UINT64 | PMIX_SIZE => i64::from_ne_bytes(bytes).try_into().ok(),
        _ => None,
    }
}

/// # Safety
/// `items` is null, or points to `count` valid items that outlive the result.
pub(super) unsafe fn items<'a, T>(items: *const T, count: usize) -> &'a [T] {
    if items.is_null() {
        return &[];
    }
    // SAFETY: `items` is not null, so the caller guarantees `count` valid items.
    unsafe { slice::from_raw_parts(items, count) }
}

/// # Safety
/// `text` is null or a C string.
pub(super) unsafe fn text(text: *const c_char) -> Option<Vec<u8>> {
    // SAFETY: the caller guarantees that a non-null `text` is a C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes().to_vec())
}

/// # Safety
/// `list` is null, or an array of C strings that ends with a null pointer.
pub(super) unsafe fn texts(list: *const *const c_char) -> Vec<Vec<u8>> {
    if list.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller guarantees a final null pointer, and reading stops there.
    (0..)
        .map_while(|index| unsafe { text(*list.add(index)) })
        .collect()
}

/// The text in a fixed-size C array, up to its first NUL.
fn from_field(field: &[u8]) -> String {
    let length = memchr::memchr(0, field).unwrap_or(field.len());
    String::from_utf8_lossy(&field[..length]).into_owned()
}

/// `text` as a fixed-size C array, truncated so that there is always a final NUL.
pub(super) fn to_field<const N: usize>(text: &[u8]) -> [u8; N] {
    let mut field = [0; N];
    let length = text.len().min(N - 1);
    field[..length].copy_from_slice(&text[..length]);
    field
}

impl Proc {
    pub(super) fn new(namespace: &str, rank: u32) -> Self {
        let nspace = to_field(namespace.as_bytes());
        Self { nspace, rank }
    }

    pub(super) fn name(&self) -> ProcName {
        (from_field(&self.nspace), self.rank)
    }
}

/// Copies an array of `pmix_info_t`, skipping entries of a type that [`Value`] cannot hold.
///
/// # Safety
/// As for [`items`].
pub(super) unsafe fn read_infos(infos: *const abi::Info, count: usize) -> Vec<Info> {
    // SAFETY: the caller meets the requirements of `items`.
    let infos = unsafe { items(infos, count) };
    let read = |info: &abi::Info| Some((from_field(&info.key), info.value.read()?));
    infos.iter().filter_map(read).collect()
}

pub(super) fn write_infos(infos: &[Info]) -> Vec<abi::Info> {
    let write = |(key, value): &Info| abi::Info {
        key: to_field(key.as_bytes()),
        flags: 0,
        value: abi::Value::new(value),
    };
    infos.iter().map(write).collect()
}

/// Moves `items` into memory from `malloc`.
fn allocate<T>(mut items: Vec<T>) -> *mut c_void {
    // SAFETY: the block is not null, is large enough and is aligned for any C type. `set_len(0)`
    // keeps the vector from dropping the items that were moved out.
    unsafe {
        let block = libc::calloc(items.len().max(1), size_of::<T>());
        assert!(!block.is_null(), "out of memory");
        ptr::copy_nonoverlapping(items.as_ptr(), block.cast(), items.len());
        items.set_len(0);
        block
    }
}

impl abi::Value {
    pub(super) fn new(value: &Value) -> Self {
        fn array<T>(kind: u16, items: Vec<T>) -> *mut c_void {
            let (size, array) = (items.len(), allocate(items));
            allocate(vec![Array { kind, size, array }])
        }
        let mut data = Data { whole: [0; 3] };
        let kind = match value {
            Value::Scalar(kind, bytes) => {
                data.scalar = *bytes;
                // If `kind` were not a scalar type, libpmix would read these bytes as a pointer.
                scalar_size(*kind).map_or(PMIX_UNDEF, |_| *kind)
            }
            Value::Text(text) => {
                data.pointer = allocate([text, &b"\0"[..]].concat());
                PMIX_STRING
            }
            Value::Bytes(bytes) => {
                let (size, bytes) = (bytes.len(), allocate(bytes.to_vec()).cast());
                data.bytes = Object { bytes, size };
                PMIX_BYTE_OBJECT
            }
            Value::Process(namespace, rank) => {
                data.pointer = allocate(vec![Proc::new(namespace, *rank)]);
                PMIX_PROC
            }
            Value::Processes(names) => {
                let procs = names.iter().map(|(name, rank)| Proc::new(name, *rank));
                data.pointer = array(PMIX_PROC, procs.collect());
                PMIX_DATA_ARRAY
            }
            Value::List(infos) => {
                data.pointer = array(PMIX_INFO, write_infos(infos));
                PMIX_DATA_ARRAY
            }
            Value::EmptyArray(kind) => {
                data.pointer = array::<u8>(*kind, Vec::new());
                PMIX_DATA_ARRAY
            }
        };
        Self { kind, data }
    }

    /// `None` for a null pointer, or a type that [`Value`] cannot hold.
    fn read(&self) -> Option<Value> {
        // SAFETY: a value comes from libpmix or from `new`, so `kind` names the union's live member,
        // and each pointer in it is null or points to what the type and the size say.
        unsafe {
            Some(match self.kind {
                PMIX_STRING => Value::Text(text(self.data.pointer.cast())?),
                PMIX_BYTE_OBJECT => {
                    let Object { bytes, size } = self.data.bytes;
                    Value::Bytes(Bytes::copy_from_slice(items(bytes, size)))
                }
                PMIX_PROC => {
                    let (namespace, rank) = self.data.pointer.cast::<Proc>().as_ref()?.name();
                    Value::Process(namespace, rank)
                }
                PMIX_DATA_ARRAY => match *self.data.pointer.cast::<Array>().as_ref()? {
                    Array {
                        kind: PMIX_INFO,
                        size,
                        array,
                    } => Value::List(read_infos(array.cast(), size)),
                    Array {
                        kind: PMIX_PROC,
                        size,
                        array,
                    } => {
                        Value::Processes(items(array.cast(), size).iter().map(Proc::name).collect())
                    }
                    _ => return None,
                },
                kind => {
                    let start = (&raw const self.data).cast();
                    scalar_value(kind, items(start, scalar_size(kind)?))
                }
            })
        }
    }
}

/// Only values from [`abi::Value::new`] are ever dropped; libpmix's are just borrowed.
impl Drop for abi::Value {
    fn drop(&mut self) {
        // SAFETY: `new` made these pointers with `allocate`, and libpmix sets any that it takes to null.
        unsafe {
            if self.kind == PMIX_DATA_ARRAY
                && let Some(array) = self.data.pointer.cast::<Array>().as_ref()
            {
                if array.kind == PMIX_INFO {
                    let infos = array.array.cast::<abi::Info>();
                    ptr::drop_in_place(ptr::slice_from_raw_parts_mut(infos, array.size));
                }
                libc::free(array.array);
            }
            if let PMIX_STRING | PMIX_BYTE_OBJECT | PMIX_PROC | PMIX_DATA_ARRAY = self.kind {
                libc::free(self.data.pointer);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_unchanged_by_conversion_to_c_and_back() {
        let flat = vec![
            (
                "number".into(),
                scalar_value(PMIX_UINT16, &7u16.to_ne_bytes()),
            ),
            ("text".into(), Value::Text(b"words".into())),
            ("bytes".into(), Value::Bytes(Bytes::from_static(b"\0\xff"))),
            ("one".into(), Value::Process("world".into(), 3)),
            ("none".into(), Value::Processes(Vec::new())),
            (
                "many".into(),
                Value::Processes(vec![("a".into(), 1), ("b".into(), 2)]),
            ),
        ];
        let nested = Value::List(vec![("inner".into(), Value::List(flat))]);
        assert_eq!(abi::Value::new(&nested).read(), Some(nested));
    }
}
