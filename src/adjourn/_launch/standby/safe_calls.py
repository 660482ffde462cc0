"""The calls that a standby may make ahead of its turn.

Each one changes nothing outside the process, and gives the same result whenever it runs. A call
that is missing here only makes the standby pause earlier.
"""


def _names(by_module: dict[str, str]) -> frozenset[str]:
    return frozenset(f"{m}.{name}" for m, names in by_module.items() for name in names.split())


_VERBOSITY = (
    "get_logger set_verbosity set_verbosity_debug set_verbosity_info set_verbosity_warning "
    "set_verbosity_error disable_progress_bar enable_default_handler enable_explicit_format"
)

# These give text, numbers, containers, paths, loggers or nothing.
RETURN_DATA = _names(
    {
        "builtins": "abs all any bool bytes callable dict enumerate float frozenset hasattr int "
        "isinstance issubclass len list range repr round set str sum tuple zip",
        "collections": "OrderedDict",
        "importlib.metadata": "version",
        "logging": "Formatter NullHandler StreamHandler addLevelName captureWarnings disable "
        "getLogger",
        "math": "ceil exp floor log log2 sqrt",
        "os": "cpu_count fspath getcwd getenv putenv unsetenv",
        "os.path": "abspath basename dirname expanduser join normpath split splitext",
        "packaging.version": "Version parse",
        "pathlib": "Path Path.cwd Path.home PurePath",
        "platform": "machine python_version system",
        "re": "compile escape match search sub",
        "sys": "setrecursionlimit",
        "warnings": "filterwarnings resetwarnings simplefilter",
        "accelerate.logging": "get_logger",
        "datasets.logging": _VERBOSITY,
        "datasets.utils.logging": _VERBOSITY,
        "diffusers.utils": "check_min_version",
        "diffusers.utils.logging": _VERBOSITY,
        "matplotlib": "use",
        "torch": "device set_default_dtype set_float32_matmul_precision set_num_threads",
        "torch.distributed": "is_available",
        "torch.multiprocessing": "set_sharing_strategy",
        "transformers.logging": _VERBOSITY,
        "transformers.utils": "check_min_version is_torch_available",
        "transformers.utils.logging": _VERBOSITY,
        "transformers.utils.versions": "require_version",
    }
)

# These give an object that we know nothing about.
RETURN_OBJECTS = _names(
    {
        "builtins": "__import__ object type",
        "click": "Choice Path",
        "collections": "namedtuple",
        "dataclasses": "field",
        "enum": "auto",
        "functools": "partial",
        "importlib": "import_module",
        "importlib.util": "find_spec",
        "typing": "NamedTuple NewType ParamSpec TypedDict TypeVar cast",
    }
)

# These, and what they return, may be applied to a function or a class.
DECORATORS = _names(
    {
        "abc": "abstractmethod",
        "builtins": "classmethod property staticmethod",
        "click": "argument command group option pass_context",
        "contextlib": "contextmanager",
        "dataclasses": "dataclass",
        "enum": "unique",
        "functools": "cache cached_property lru_cache total_ordering wraps",
        "hydra": "main",
        "lightning_utilities.core.rank_zero": "rank_zero_only",
        "torch": "compile enable_grad inference_mode no_grad",
        "torch.distributed.elastic.multiprocessing.errors": "record",
        "typing": "final overload runtime_checkable",
        "typing_extensions": "override",
    }
)

CONTEXT_MANAGERS = _names({"contextlib": "suppress", "warnings": "catch_warnings"})

# Without an argument, these would take their seed from the moment.
SEEDS = _names({"numpy.random": "seed", "random": "seed", "torch": "manual_seed"})

# Methods that are harmless on anything that RETURN_DATA gives. `Path.replace` renames a file.
METHODS = frozenset(
    "absolute addFilter addHandler as_posix endswith expanduser format get getChild items join "
    "joinpath keys lower lstrip partition removeprefix removesuffix rpartition rsplit rstrip "
    "setFormatter setLevel split startswith strip upper values with_name with_suffix".split()
)
