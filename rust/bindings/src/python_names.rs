//! Every name in the Python package that Rust uses. Adding one takes one line in a table below.
//!
//! No compiler sees when Python renames something, so `tests/test_package.py` resolves them all.
//! Python's own protocols, such as `__dlpack__` and `fileno`, are not listed.

use pyo3::prelude::*;

use crate::once::{Imported, Member};

/// A module, and the dotted name of something in it.
type FullName = (&'static str, &'static str);

/// Functions and constants of modules: `cuda::TO_TORCH.call(py, args)`.
macro_rules! attributes {
    ($($group:ident in $module:literal { $($item:ident = $name:literal,)* })*) => {
        $(pub mod $group {
            pub const MODULE: &str = $module;
            $(pub static $item: super::Imported = super::Imported::new(MODULE, $name);)*
        })*
        const ATTRIBUTES: &[FullName] = &[$($(($module, $name),)*)*];
    };
}

/// Methods and slots of classes: `builder::FILL.call(object, args)`.
macro_rules! members {
    ($(
        $(#[$lint:meta])?
        $group:ident of $module:literal, $class:literal { $($item:ident = $name:literal,)* }
    )*) => {
        $($(#[$lint])? pub mod $group {
            $(pub static $item: super::Member = super::Member::new($name);)*
        })*
        const MEMBERS: &[FullName] = &[$($(($module, concat!($class, ".", $name)),)*)*];
    };
}

/// Classes of `tensorkeep._errors`: `ChecksumError::new_err(args)`.
macro_rules! exceptions {
    ($($class:ident,)*) => {
        $(pyo3::import_exception!(tensorkeep._errors, $class);)*
        const EXCEPTIONS: &[FullName] = &[$(("tensorkeep._errors", stringify!($class)),)*];

        /// PyO3 would import each on first use, under a lock that a fork can leave held.
        fn import_exceptions(py: Python<'_>) {
            $(py.get_type::<$class>();)*
        }
    };
}

attributes! {
    cuda in "tensorkeep._storage.cuda" {
        AS_STORAGE = "as_storage",
        CURRENT_DEVICE = "current_device",
        CURRENT_STREAM = "current_stream",
        RELEASE_IDLE_MEMORY = "release_idle_memory",
        TO_TORCH = "to_torch",
        TORCH_EXTENT = "torch_extent",
    }
    cuda_sharing in "tensorkeep._storage.cuda_sharing" {
        COLLECT = "collect",
        DECLINE = "decline",
        RECEIVE = "receive",
        SHARE = "share",
    }
    dtypes in "tensorkeep._dtypes" {
        FOREIGN_NAME = "foreign_name",
        NUMPY_DTYPE = "numpy_dtype",
    }
    holding in "tensorkeep._storage.holding" {
        CPU = "CPU",
        ADDRESS_OF = "address_of",
        IS_SHARED = "is_shared",
        POINTER_TO = "pointer_to",
        SIZE_OF = "size_of",
        SWAP_MEMORY = "swap_memory",
        USERS_OF = "users_of",
    }
    sharing_gate in "tensorkeep._storage.sharing_gate" {
        KEEPER_OF = "keeper_of",
    }
    interop in "tensorkeep._storage.interop" {
        CALLED_BY_TORCH = "called_by_torch",
        DENSE = "dense",
        FORBID_RESIZING = "forbid_resizing",
        LOCATE_IN_TORCH = "locate_in_torch",
        NUMPY_BYTES = "numpy_bytes",
        TO_NUMPY = "to_numpy",
        TO_TORCH = "to_torch",
        TORCH_EXTENT = "torch_extent",
    }
    legacy in "tensorkeep._storage.legacy" {
        STORAGE_TYPE = "storage_type",
    }
    pickling in "tensorkeep._storage.pickling" {
        DEEP_COPY = "deep_copy",
        LIKE = "like",
        REDUCE = "reduce",
    }
    records in "tensorkeep._storage.records" {
        READ = "read",
        READ_NEW = "read_new",
        WRITE = "write",
    }
    sharing in "tensorkeep._storage.sharing" {
        POSSIBLE_RECEIVERS = "possible_receivers",
        REGISTER = "register",
    }
    storage_errors in "tensorkeep._storage.errors" {
        CREATE = "create",
        FROM_ERRNO = "from_errno",
    }
    weak in "tensorkeep._storage.weak" {
        ACQUIRE = "acquire",
        RELEASE = "release",
        RESOLVE = "resolve",
    }
    torch in "torch" {
        TENSOR = "Tensor",
        UNTYPED_STORAGE = "UntypedStorage",
    }
}

members! {
    builder of "tensorkeep._pickling.builder", "Builder" {
        CREATE = "create",
        FILL = "fill",
        NOTE_EFFECT = "note_effect",
        SYMBOL = "symbol",
    }
    chunk_codec of "tensorkeep._transforms.built_in", "_ChunkCodec" {
        DECODE = "decode",
        ENCODE = "encode",
    }
    file_system of "tensorkeep._remote.file_systems", "FileSystem" {
        CREATE = "create",
        DESCRIBE = "describe",
        LIST = "list",
        OPEN = "open",
        REMOVE = "remove",
        REMOVE_FOLDER = "remove_folder",
        STAT = "stat",
    }
    fsspec_reading of "tensorkeep._remote.file_systems", "Reading" {
        HAS_CHANGED = "has_changed",
        READ_AT = "read_at",
    }
    fsspec_writing of "tensorkeep._remote.file_systems", "Writing" {
        ABORT = "abort",
        CLOSE = "close",
        COMMIT = "commit",
        WRITE = "write",
    }
    lazy_tensor of "tensorkeep._values.lazy", "LazyTensor" {
        LOADER = "_loader",
        SHAPE_FOR = "_shape_for",
        VIEW = "_view",
        WRAPPER = "_wrapper",
    }
    metadata_builder of "tensorkeep._distributed.metadata", "MetadataBuilder" {
        PLAIN_RECORDS = "plain_records",
    }
    #[expect(dead_code, reason = "`derive(FromPyObject)` reads them by its struct's field names")]
    recipe of "tensorkeep._pickling.reducer", "Recipe" {
        ARGS = "args",
        CALLABLE = "callable",
        EFFECTS = "effects",
        ENTRIES = "entries",
        IS_CONTAINER = "is_container",
        IS_NEW = "is_new",
        ITEMS = "items",
        KWARGS = "kwargs",
        SETTER = "setter",
        STATE = "state",
    }
    reducer of "tensorkeep._pickling.reducer", "Reducer" {
        EXPLAIN = "explain",
        IN_ORDER = "in_order",
        REDUCE = "reduce",
    }
    resolver of "tensorkeep._transforms.resolver", "Resolver" {
        PIPELINE = "pipeline",
        STREAM = "stream",
    }
}

exceptions! {
    CheckpointError,
    ChecksumError,
    ConflictError,
    ModifiedError,
    CorruptCheckpointError,
    DecryptionKeyError,
    IncompatibleError,
    LimitExceededError,
    UnsavableValueError,
    UnsupportedFormatError,
}

/// Every name in the tables, with its module.
#[pyfunction]
fn _python_names() -> Vec<FullName> {
    [ATTRIBUTES, MEMBERS, EXCEPTIONS].concat()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    import_exceptions(module.py());
    module.add_function(wrap_pyfunction!(_python_names, module)?)
}
