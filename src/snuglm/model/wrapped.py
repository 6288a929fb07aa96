"""Any causal language model of transformers, behind `CausalLM`. Only transformers' own classes are built."""

import contextlib
import functools
import inspect
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
import transformers
import transformers.activations
import transformers.integrations.hub_kernels
import transformers.masking_utils
import transformers.pytorch_utils
from torch import Tensor, nn

from snuglm.config.adapter import Adapter
from snuglm.config.execution import Kernels
from snuglm.config.spec import ModelSpec
from snuglm.model import lean
from snuglm.model.attention import KVCache
from snuglm.model.causal_lm import CausalLM
from snuglm.model.frozen import FrozenWeight
from snuglm.model.prefixes import Branch, branches_of
from snuglm.model.products import is_own
from snuglm.model.projection import Weights, show
from snuglm.model.recompute import recomputed
from snuglm.model.row_caches import RowCaches
from snuglm.model.stand_in import StandIn, Unusable, is_one_index
from snuglm.model.together import Together
from snuglm.model.wrapped_attention import Row, attending, cached_row, current_row, packed_row, plain_rows
from snuglm.model.wrapped_caches import State, WrappedCache, WrappedCaches

# The names under which the families take and return what they remember. The first is the newest.
STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")
PLAIN_LINEARS = (nn.Linear, transformers.pytorch_utils.Conv1D)
# Eight operators each, for a function that PyTorch has in one.
SPELLED_OUT_GELUS = (transformers.activations.NewGELUActivation, transformers.activations.FastGELUActivation)


def parse_config(text: str) -> Any:
    with tempfile.TemporaryDirectory() as folder, quiet():
        Path(folder, "config.json").write_text(text, encoding="utf-8")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def transformers_model(config_text: str) -> Any:
    """On the meta device. The kernels are named here, since a config could name some to download."""
    config = parse_config(config_text)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if hasattr(config, "rescale_every"):  # RWKV would rescale its weights in place, except in training mode.
        config.rescale_every = 0
    no_downloads = _replaced(transformers.integrations.hub_kernels, "get_kernel", _refuse_kernel)
    with torch.device("meta"), quiet(), no_downloads:
        model = kind._from_config(
            config,
            dtype=torch.float32,
            attn_implementation="sdpa" if kind._supports_sdpa else "eager",
            experts_implementation="eager",
        )
    for name, module in list(model.named_modules()):
        if isinstance(module, SPELLED_OUT_GELUS):
            model.set_submodule(name, nn.GELU("tanh"))
    # The head goes last, so that a tied matrix is known by the embedding's name.
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    for name, child in list(model.named_children()):
        if head in child.modules() and embedding not in child.modules():
            model._modules[name] = model._modules.pop(name)
    return model.eval()


def _refuse_kernel(name: str, *others: Any, **options: Any) -> None:
    """Some families fetch one from the Hub as they are built, and without it use PyTorch's."""
    raise ImportError(f"snuglm never runs downloaded code, such as the kernel {name}")


def first_buffers(config_text: str, names: list[str]) -> dict[str, Tensor]:
    """As transformers computes them, in a model whose parameters stay on the meta device."""
    if not names:
        return {}
    model = transformers_model(config_text)
    for name in names:
        path, _, key = name.rpartition(".")
        model.get_submodule(path)._buffers[key] = torch.zeros_like(model.get_buffer(name), device="cpu")
    for module in model.modules():
        module._is_hf_initialized = False
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    return {name: model.get_buffer(name) for name in names}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Its advice, such as to install a kernel, is for other programs."""
    level = transformers.logging.get_verbosity()
    if level == transformers.logging.ERROR:  # Setting it visits every logger, and each block comes here.
        yield
        return
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


class Wrapped(CausalLM):
    """It stays in eval mode, so that the family's own dropout cannot make a step unrepeatable."""

    holds_frozen_parameters = False

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        super().__init__(spec, kernels)
        assert spec.foreign is not None
        self.foreign = spec.foreign
        self.packs = self.shares_prefixes = spec.packs
        inner = transformers_model(self.foreign.config)
        # Its children become ours, so that the parameters keep their names.
        object.__setattr__(self, "inner", inner)
        self._modules, self._parameters, self._buffers = inner._modules, inner._parameters, inner._buffers
        for name, role in spec.roles().items():
            if role == "buffer":  # Stored, so it is loaded like a weight, and never trained.
                owner, key = self._owner(name)
                buffer = owner.get_buffer(key)
                delattr(owner, key)
                owner.register_parameter(key, nn.Parameter(buffer, requires_grad=False))
        self._owners: dict[str, list[tuple[nn.Module, str]]] = {}
        names = {parameter: name for name, parameter in self.named_parameters()}
        for alias, parameter in self.named_parameters(remove_duplicate=False):
            self._owners.setdefault(names[parameter], []).append(self._owner(alias))
        self._read_by_head: list[Tensor] = []
        self._head_output: Tensor | None = None
        inner.get_output_embeddings().forward = self._stop_at_head
        for index, block in enumerate(self.blocks):
            block.forward = functools.partial(self._run_block, index, block, block.forward)

    inner: Any

    def train(self, mode: bool = True) -> Self:
        return self

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.inner.get_submodule(self.foreign.blocks))

    def get_submodule(self, target: str) -> nn.Module:
        return self.inner.get_submodule(target)

    def _owner(self, name: str) -> tuple[nn.Module, str]:
        path, _, key = name.rpartition(".")
        return self.get_submodule(path), key

    def store_as(self, dtype: torch.dtype, frozen: bool) -> None:
        """Frozen matrices are held apart, and the little that is left stays fp32."""
        roles = self.spec.roles()
        for name, parameter in self.named_parameters():
            if roles[name] != "buffer":
                parameter.data = parameter.data.to(torch.float32 if frozen else dtype)
                parameter.requires_grad_(not frozen)
        if self.kernels.fused and not frozen:
            for module in self._in_blocks:
                # Falcon's only adds its bias apart.
                if type(module) in PLAIN_LINEARS or type(module).__name__ == "FalconLinear":
                    module.forward = functools.partial(_trained_linear, module)

    def hold(self, name: str, weight: FrozenWeight) -> None:
        shape = self.spec.shapes()[name]
        stand_in = StandIn.of(weight, shape, self.dtype, transposed=self.spec.roles()[name] == "transposed")
        if name == self.spec.embedding:
            stand_in.after_lookup = self.with_learned_tokens
        for owner, key in self._owners[name]:
            delattr(owner, key)
            setattr(owner, key, stand_in)

    def _multiply_in(self, dtype: torch.dtype) -> None:
        super()._multiply_in(dtype)
        for (owner, key), *_ in self._owners.values():
            if isinstance(weight := getattr(owner, key), StandIn):
                weight.product_dtype = dtype

    def add_adapter(self, adapter: Adapter) -> None:
        super().add_adapter(adapter)
        for name in adapter.adapted(self.spec.matrices()):
            module = self.get_submodule(name)
            if type(module) in PLAIN_LINEARS:
                module.forward = functools.partial(_adapted_linear, module)
            else:
                module.register_forward_hook(_add_adapter)

    def make_buffers(self, device: torch.device) -> None:
        names = [name for name, _ in self.named_buffers(remove_duplicate=False)]
        for name, buffer in first_buffers(self.foreign.config, names).items():
            owner, key = self._owner(name)
            owner._buffers[key] = buffer.to(device)

    def output_weights(self) -> Weights:
        head = self.inner.get_output_embeddings()
        weight = head.weight.frozen if isinstance(head.weight, StandIn) else head.weight
        return Weights(weight, getattr(head, "bias", None))

    def new_cache(self, capacity: int, device: torch.device) -> KVCache | WrappedCache:
        return KVCache(self.spec, capacity, self.dtype, device) if self.foreign.row_caches else WrappedCache()

    def new_caches(self, context: int, device: torch.device) -> RowCaches | WrappedCaches:
        return (RowCaches if self.foreign.row_caches else WrappedCaches)(self, context, device)

    def hidden(
        self,
        tokens: Tensor,
        *,
        cache: KVCache | Together | WrappedCache | None = None,
        lengths: list[int] | None = None,
        noise: Tensor | None = None,
        where: Tensor | None = None,
        branches: Sequence[Branch] = (),
    ) -> Tensor:
        if lengths:
            branches = branches_of(lengths, [0] * len(lengths))
        if isinstance(cache, WrappedCache):
            x = self._continue(tokens, cache)
        elif cache is not None:
            x = self.run(tokens, row=cached_row(cache, tokens, self.kernels, self.dtype))[0]
            if isinstance(cache, KVCache):
                cache.length += tokens.shape[1]
        elif branches and self._reads_together(branches):
            self.spec.check_context(max(len(each.path) for each in branches))
            x = self.run(tokens, row=packed_row(branches, self.kernels, self.dtype, tokens.device))[0]
        elif branches:
            x = torch.cat([self.hidden(tokens[:, path])[-own:] for path, own in branches if own])[None]
        else:
            self.spec.check_context(tokens.shape[1])
            x = self.run(tokens, row=plain_rows(tokens, self.kernels, self.dtype) if self.packs else None)[0]
        x = x.flatten(0, 1)
        return (x if where is None else x.index_select(0, where)).float()

    def _reads_together(self, branches: Sequence[Branch]) -> bool:
        """LongRoPE would give short examples the frequencies of a long one."""
        return self.packs and len({len(each.path) > self.rotary_switch for each in branches}) == 1

    def _continue(self, tokens: Tensor, cache: WrappedCache) -> Tensor:
        """A recurrent state cannot be taken back, and some families go on from one only token by token."""
        count, held = tokens.shape[1], cache.held
        goes_on = cache.state and cache.length == held and (count == 1 or self.foreign.attention_only)
        if held <= self.rotary_switch < held + count:
            goes_on = False
        state, cache.state = cache.state if goes_on else {}, {}  # If interrupted, it is not trusted again.
        if not goes_on:
            tokens = torch.cat([torch.cat([*cache.tokens, tokens], dim=1)[:, : cache.length], tokens], dim=1)
            cache.tokens = []
        cache.tokens.append(tokens)
        if self.foreign.caches:
            x, cache.state = self.run_cached(tokens, state, cache.length)
        else:
            x = self.run(tokens)[0]
        cache.length += count
        return x[:, -count:]

    def run_cached(self, tokens: Tensor, state: State, start: int) -> tuple[Tensor, State]:
        """With a `state`, the tokens begin at `start`, which some families cannot tell from the state."""
        if state and self._takes_positions:
            positions = torch.arange(start, start + tokens.shape[1], device=tokens.device)
            state = state | {"position_ids": positions[None]}
        return self._run_remembering(tokens, state)

    def run_padded(self, tokens: Tensor, state: State, starts: list[int]) -> tuple[Tensor, State]:
        """One token for each row of a state that is padded on the left."""
        positions = torch.tensor(starts)[:, None]
        inputs = {"attention_mask": (torch.arange(max(starts), -1, -1) <= positions).long()}
        inputs |= {"position_ids": positions} if self._takes_positions else {}
        return self._run_remembering(tokens, state | {key: x.to(tokens.device) for key, x in inputs.items()})

    def _run_remembering(self, tokens: Tensor, inputs: dict[str, Any]) -> tuple[Tensor, State]:
        x, output = self.run(tokens, use_cache=True, **inputs)
        remembered = {name: value for name, value in output.items() if name in STATE_NAMES}
        return x, {self._state_argument or name: value for name, value in remembered.items()}

    def run(
        self, tokens: Tensor, head_output: Tensor | None = None, row: Row | None = None, **options: Any
    ) -> tuple[Tensor, Any]:
        """What the head is given, and the model's output. The head itself is skipped."""
        if row:
            options["position_ids"] = row.positions.expand_as(tokens)
        else:
            self.spec.check_context(tokens.shape[1])
        self._head_output, self._read_by_head = head_output, []
        outside = (
            [each for each in self.inner.modules() if each not in self._in_blocks] if self._narrow else []
        )
        # transformers reads the positions back from the device to see if rows are packed, which `row` says.
        unpacked = _replaced(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
        with self._computing(outside, tokens.device), quiet(), unpacked, attending(self.inner.config, row):
            output = self.inner(input_ids=tokens, return_dict=True, **{"use_cache": False} | options)
        if [x.shape[:-1] for x in self._read_by_head] != [tokens.shape]:
            raise Unusable("it does not give its head one state for each token")
        return self._read_by_head.pop(), output

    def _stop_at_head(self, x: Tensor, *others: Any, **options: Any) -> Tensor:
        self._read_by_head.append(x)
        return x.new_zeros(*x.shape[:-1], 1) if self._head_output is None else self._head_output

    def _run_block(
        self, index: int, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        row = current_row.get()  # A recomputation comes after `run` has ended.

        def compute() -> Any:
            modules = list(block.modules()) if self._narrow or self._trained_experts else []
            with self._computing(modules, self._device), quiet(), attending(self.inner.config, row):
                return forward(*args, **kwargs)

        return (
            recomputed(compute) if index < self.recomputed_blocks and torch.is_grad_enabled() else compute()
        )

    @functools.cached_property
    def _takes_positions(self) -> bool:
        return "position_ids" in inspect.signature(self.inner.forward).parameters

    @functools.cached_property
    def _state_argument(self) -> str | None:
        taken = inspect.signature(self.inner.forward).parameters
        return next((name for name in STATE_NAMES if name in taken), None)

    @functools.cached_property
    def rotary_switch(self) -> int:
        """Past this many tokens LongRoPE changes its frequencies, and so every key in a cache."""
        rotary = getattr(self.inner.config, "rope_parameters", None) or {}
        return rotary["original_max_position_embeddings"] if rotary.get("rope_type") == "longrope" else -1

    @functools.cached_property
    def _trained_experts(self) -> set[tuple[nn.Module, str]]:
        roles = self.spec.roles()
        trained = (name for name, parameter in self.named_parameters() if parameter.requires_grad)
        return {self._owner(name) for name in trained if roles.get(name) == "experts"}

    @functools.cached_property
    def _in_blocks(self) -> set[nn.Module]:
        return {module for block in self.blocks for module in block.modules()}

    @functools.cached_property
    def _narrow(self) -> bool:
        """Whether weights are trained in bf16 while the products are of another type."""
        return self.dtype != torch.bfloat16 and any(p.dtype == torch.bfloat16 for p in self.parameters())

    @contextlib.contextmanager
    def _computing(self, modules: list[nn.Module], device: torch.device) -> Iterator[None]:
        """Products in the model's type. Meanwhile narrow weights and experts are shadowed in the modules."""
        self._device, widened = device, functools.cache(Tensor.float)  # Tied weights share one copy.
        with contextlib.ExitStack() as undo:
            for module in modules:
                for key, parameter in module.named_parameters(recurse=False):
                    shadow: Tensor = parameter
                    if self._narrow and parameter.dtype == torch.bfloat16:
                        shadow = widened(parameter)
                    if (module, key) in self._trained_experts:
                        shadow = _Experts.of(shadow)
                    if shadow is not parameter:
                        vars(module)[key] = shadow
                        undo.callback(vars(module).pop, key)
            if self.dtype != torch.float32 and device.type != "meta":
                undo.enter_context(torch.autocast(device.type, self.dtype, cache_enabled=False))
            yield


def _adapted_linear(module: Any, x: Tensor) -> Tensor:
    weight = module.weight
    weights = Weights(weight.frozen, module.bias, module.lora_a, module.lora_b, module.lora_scale)
    out = lean.linear(x.reshape(-1, x.shape[-1]).to(weight.product_dtype), weights)
    return out.view(*x.shape[:-1], out.shape[-1])


def _trained_linear(module: Any, x: Tensor) -> Tensor:
    """By a CPU's own products, where it has them."""
    if torch.compiler.is_compiling() or not is_own(x):
        return type(module).forward(module, x)
    # A family may turn autocast off for a router.
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
    out = lean.linear(x.reshape(-1, x.shape[-1]).to(dtype), Weights(weight, module.bias))
    return out.view(*x.shape[:-1], out.shape[-1])


def _add_adapter(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    down, up = module.lora_a.to(output.dtype), module.lora_b.to(output.dtype)
    x = inputs[0].reshape(-1, down.shape[1]).to(output.dtype)
    show(x, [Weights(module.weight, lora_a=module.lora_a)])
    low = F.linear(x, down)
    return torch.addmm(output.reshape(-1, len(up)), low, up.T, alpha=module.lora_scale).view(output.shape)


class _Experts(Tensor):
    """A stack that is taken apart once. Indexed, each expert would get a gradient as large as all of it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    parts: tuple[Tensor, ...]

    @classmethod
    def of(cls, stack: Tensor) -> "_Experts":
        made = stack.as_subclass(cls)
        made.parts = stack.unbind()
        return made

    def __getitem__(self, index: Any) -> Tensor:
        return self.parts[int(index)] if is_one_index(index) else super().__getitem__(index)


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    was = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, was)
