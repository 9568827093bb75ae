"""Reads the wrapper: the Python function that Inductor generates to launch a graph's kernels."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

_DEFINITION = re.compile(r"^(\w+) = async_compile\.", re.MULTILINE)
_COMMENT = re.compile(r"# .*Source Nodes: \[(.*)\], Original ATen: \[(.*)\]")
_STATEMENT = re.compile(r"(?:(\w+) = )?(?:([\w.]+)\()?(.*)")
_WORD = re.compile(r"[A-Za-z_]\w*")
_ALLOCATION = re.compile(r"empty_|alloc_from_pool")
_NO_KERNEL = re.compile(
    r"assert_|reinterpret_tensor|get_raw_stream|copy_(if_)?misaligned|args\.|math\.|torch\.(cuda|xpu|_C)\.|"
    r"(max|min|int|float|len)$|\w+\.(size|stride|item|append|clear|view)$|torch\.ops\.aten\.(view|reshape)\."
)
# In place of the words of a Triton kernel that the user wrote.
USERS_KERNEL = "custom"
_PRODUCT = re.compile(r"(?<![a-z])([a-z]*mm|convolution|linear|attention)(?![a-z])")


@dataclass(eq=False, repr=False)
class Buffer:
    """A tensor of the wrapper's."""

    name: str
    is_input: bool = False
    writer: "Kernel | None" = None
    readers: list["Kernel"] = field(default_factory=list)
    # What was in its memory before, which a kernel that works in place reads.
    replaces: "Buffer | None" = None
    # The slices through which a concatenation is written.
    parts: list["Buffer"] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Kernel:
    """One launch."""

    callee: str
    # The lines of its first allocation and of the launch, counted from the wrapper's own.
    first_line: int
    line: int
    is_generated: bool
    # A matrix product, convolution or attention. Inductor fuses all that lies between those.
    is_product: bool
    # The names of its ATen operators, and of its last FX node.
    words: str
    node: str | None
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)

    def readers(self) -> list["Kernel"]:
        return [reader for buffer in self.writes for reader in buffer.readers]

    def place_in_graph(self) -> int:
        """Kernels are launched in another order than the graph's, but buffers are numbered in that one."""
        numbers = (buffer.name.removeprefix("buf") for buffer in self.writes)
        return min((int(number) for number in numbers if number.isdigit()), default=0)


class Wrapper:
    def __init__(self, source: str, first_line: int, takes_tensor: list[bool]) -> None:
        """`takes_tensor` says which of its inputs are tensors. Others are sizes, or random generators."""
        self._takes_tensor = takes_tensor
        self.lines = _function_at(source, first_line)
        self.kernels: list[Kernel] = []
        self.inputs: list[Buffer] = []
        self.outputs: list[Buffer | None] = []
        self._buffers: dict[str, Buffer] = {}
        self._in_place = _count_in_place_arguments(source)
        self._read()

    def tensor_inputs(self) -> list[Buffer]:
        return [
            buffer for buffer, is_tensor in zip(self.inputs, self._takes_tensor, strict=True) if is_tensor
        ]

    def _read(self) -> None:
        comment = start = None
        for number, line in enumerate(self.lines[1:], 1):
            text = line.strip()
            if text.startswith("#"):
                comment = _COMMENT.match(text) or comment
            elif text.endswith(" = args"):
                self.inputs = [Buffer(name, is_input=True) for name in _WORD.findall(text)[:-1]]
                self._buffers.update((buffer.name, buffer) for buffer in self.tensor_inputs())
            elif text.startswith("return "):
                self.outputs = [self._first_in(item) for item in _returned(text)]
            elif text.endswith(":"):
                start = None
            elif not text.startswith(("del ", "assert")) and (statement := _STATEMENT.match(text)):
                target, callee, rest = statement.groups()
                if target and (text.endswith("# reuse") or (callee and _ALLOCATION.match(callee))):
                    self._buffers[target] = Buffer(target, replaces=self._first_in(rest))
                    start = start or number
                elif callee and not _NO_KERNEL.match(callee):
                    self._connect(self._add_kernel(callee, start or number, number, comment), target, rest)
                    comment = start = None
                elif target and (viewed := self._first_in(rest)):
                    is_part = text.endswith("# alias") and viewed.writer is None and not viewed.is_input
                    self._buffers[target] = Buffer(target) if is_part else viewed
                    viewed.parts += [self._buffers[target]] * is_part

    def _all_in(self, text: str) -> list[Buffer]:
        return [self._buffers[word] for word in _WORD.findall(text) if word in self._buffers]

    def _first_in(self, text: str) -> Buffer | None:
        return next(iter(self._all_in(text)), None)

    def _add_kernel(self, callee: str, first_line: int, line: int, comment: re.Match[str] | None) -> Kernel:
        is_generated = callee.removesuffix(".run") in self._in_place
        # A library's kernel also lists what made its inputs. On the CPU, a generated one has no comment.
        words = comment[2] if comment and is_generated else callee
        if is_generated and not callee.startswith(("triton_", "cpp_")):
            words = USERS_KERNEL
        is_product = (not is_generated or "_tem_" in callee) and _PRODUCT.search(words) is not None
        node = comment[1].rpartition(" ")[2] if comment else None
        self.kernels.append(Kernel(callee, first_line, line, is_generated, is_product, words, node))
        return self.kernels[-1]

    def _connect(self, kernel: Kernel, target: str | None, arguments: str) -> None:
        """The first kernel to be given a buffer writes it."""
        buffers = self._all_in(f"{kernel.callee.partition('.')[0]} {arguments}")
        in_place = buffers[: self._in_place.get(kernel.callee.removesuffix(".run"), 0)]
        buffers += [old for new in in_place if (old := new.replaces) and (old.writer or old.is_input)]
        for buffer in buffers:  # It grows, since a part can have parts.
            buffers += [part for part in buffer.parts if part.writer or part.parts]
        if target:
            buffers.append(self._buffers.setdefault(target, Buffer(target)))
        for buffer in dict.fromkeys(buffers):
            if buffer.writer or buffer.is_input:
                buffer.readers.append(kernel)
                kernel.reads.append(buffer)
            elif not buffer.parts:
                buffer.writer = kernel
                kernel.writes.append(buffer)


def _count_in_place_arguments(source: str) -> dict[str, int]:
    """For each generated kernel. They are its first arguments."""
    starts = [(match[1], match.end()) for match in _DEFINITION.finditer(source)]
    return {
        name: len(set(re.findall(r"in_out_ptr\d+", source[start:end])))
        for (name, start), (_, end) in pairwise([*starts, ("", len(source))])
    }


def _function_at(source: str, first_line: int) -> list[str]:
    header, *lines = source.split("\n")[first_line - 1 :]
    indent = header[: header.index("def call(")]
    ends = (n for n, line in enumerate(lines) if line.strip() and not line.startswith(f"{indent} "))
    return [line.removeprefix(indent) for line in (header, *lines[: next(ends, None)])]


def _returned(statement: str) -> list[str]:
    """The items of `return (a, view(b, (1, 2)), )`."""
    items, depth = [""], 0
    for piece in re.split(r"([(),])", statement):
        depth += (piece == "(") - (piece == ")")
        if piece == "," and depth == 1:
            items.append("")
        else:
            items[-1] += piece
    return items[:-1]
