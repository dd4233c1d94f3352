"""Random layers, in shards. A shard fixes what kernels are specialised on, and its draws vary all else."""

from dataclasses import dataclass, replace

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import turnout
from support.cases import DEEPSEEK_V4, FORMATS, FP16, FP32, Case, has_packed_form
from support.gradients import adapted, assert_gradients_close, gradients, parameters, parameters_of
from support.layouts import laid_out, with_tensors
from turnout import Activation, Placement, Router, Routing, reference, testing
from turnout.convert.prepare import pack
from turnout.dispatch.selection import GLUON
from turnout.weights import projections

BF16, INT32, INT64, UINT32 = torch.bfloat16, torch.int32, torch.int64, torch.uint32
HIGH = {"precision": "high"}
NEAR_TIE = 1e-5  # some ten times what fp32 can be off in a score
STREAMED = 4  # tokens up to which Hopper's kernels are specialised on the sizes too


@dataclass(frozen=True)
class Shard:
    case: Case  # with the least sizes
    step: int = 16  # by which they grow
    total: int | None = None  # experts, if the case has a placement
    choice: torch.dtype = FP32  # of the logits; an integer type is that of a finished routing's ids
    rows: str = "aligned"  # the layout of x and out
    weights: str = "aligned"
    others: str = "odd"

    def __str__(self):
        return self.case.name


def portable(name, *args, **options):
    return Case(name, *args, declined_by=GLUON, **options)


# FP8 with precision="fast" is held to its limit only from 512 values a row on.
# fmt: off
SHARDS = [
    Shard(portable("bf16-odd", sizes=(5, 41, 27), router=Router(3, score="sigmoid"), inputs=("expert_scale",),
                   experts={"bias": True, "weight_on": "input"}), rows="odd", weights="odd", others="stepped"),
    Shard(portable("fp32", dtype=FP32, sizes=(7, 40, 24), router=Router(7),
                   experts={"layout": "interleaved", "activation": "relu2"}), choice=INT64, weights="stepped"),
    Shard(portable("fp8-small_blocks", "fp8_block", sizes=(3, 72, 40), options=HIGH,
                   experts={"block": (24, 48), "layout": "up_gate", "bias": True}), choice=INT32, rows="transposed"),
    Shard(portable("mxfp4-fp16", "mxfp4", FP16, sizes=(6, 96, 32), router=Router(2, score="sigmoid"),
                   experts={"bias": True, "activation": "gelu_tanh"}), step=32, choice=FP16, weights="odd"),

    Shard(Case("bf16", sizes=(12, 64, 64), router=Router(4)), choice=BF16, others="aligned"),
    Shard(Case("bf16-140_experts", sizes=(140, 128, 64), router=Router(8), experts={"layout": "pair"}), choice=INT32),
    Shard(Case("fp16-bias-gelu", dtype=FP16, sizes=(5, 192, 64), router=Router(3), placement="range",
               experts={"bias": True, "activation": "gelu_tanh", "layout": "up_gate"}),
          total=9, choice=UINT32, rows="transposed", others="transposed"),
    Shard(Case("bf16-ungated-map", sizes=(7, 128, 128), router=Router(5, renormalize=False), placement="map",
               experts={"layout": "up", "activation": "relu2", "weight_on": "intermediate"}),
          total=20, rows="odd"),
    Shard(Case("bf16-llama4", sizes=(8, 64, 48), router=Router(1, score="sigmoid", renormalize=False),
               experts={"weight_on": "input", "layout": "interleaved"}, options=HIGH), choice=BF16),

    Shard(Case("fp8", "fp8_block", sizes=(6, 512, 768), router=Router(2)), step=64, choice=INT64),
    Shard(Case("fp8-deepseek_v3", "fp8_block", sizes=(8, 512, 512), placement="range", experts={"layout": "up_gate"},
               router=Router(8, score="sigmoid", scale=2.5, num_groups=8, top_groups=4),
               inputs=("x_scale", "choice_bias")), step=64, total=256, others="transposed"),
    Shard(Case("fp8-pair-top1", "fp8_block", sizes=(4, 528, 784), router=Router(1), experts={"layout": "pair"}),
          choice=INT32),
    Shard(Case("fp8-high-gpt_oss", "fp8_block", FP16, sizes=(6, 144, 80), gain=3, options=HIGH,
               router=Router(3, num_groups=3, top_groups=2, group_score="max"),
               experts={"layout": "interleaved", "activation": "gpt_oss", "bias": True}), rows="stepped"),

    Shard(Case("mxfp4-gpt_oss", "mxfp4", sizes=(8, 192, 64), router=Router(4), gain=4,
               experts={"layout": "interleaved", "activation": "gpt_oss", "bias": True}), step=64, choice=INT32),
    Shard(Case("mxfp4-deepseek_v4", "mxfp4", sizes=(6, 256, 256), router=DEEPSEEK_V4, gain=6,
               experts={"layout": "pair", "activation": Activation(limit=10), "rounding": "deepseek_v4"},
               inputs=("choice_bias",), options={**HIGH, "batch_invariant": True}), step=64, choice=BF16),
    Shard(Case("mxfp4-fp8_x-map", "mxfp4", sizes=(5, 128, 256), router=Router(3), placement="map", inputs=("x_scale",),
               experts={"layout": "up_gate", "weight_on": "intermediate"}),
          step=64, total=8, choice=INT64, weights="transposed", others="stepped"),
    Shard(Case("mxfp4-fp8", "mxfp4", sizes=(6, 512, 768), options={"precision": "fp8"}),
          step=64, choice=INT32, rows="odd"),
    Shard(Case("nvfp4", "nvfp4", sizes=(7, 192, 128), router=Router(3),
               experts={"layout": "interleaved", "bias": True}), step=64, others="stepped"),
    Shard(Case("int4-fp16", "int4", FP16, sizes=(5, 128, 192), experts={"block": (1, 32), "activation": "gelu"}),
          step=64, choice=INT64),
    Shard(Case("fp8-by_channel", "fp8_block", sizes=(5, 528, 784), experts={"block": (1, None)}), choice=INT32),

    Shard(portable("nvfp4-16", "nvfp4", FP16, sizes=(4, 80, 48), experts={"layout": "pair"}), weights="odd"),
    Shard(portable("int4-96", "int4", sizes=(4, 160, 96), experts={"block": (1, 96)}), step=32, weights="transposed"),
    Shard(portable("bf16-input_major-shared", sizes=(4, 64, 48), shared={"size": 80}, inputs=("shared_scale",),
                   experts={"activation": Activation(limit=1.0, clamp="after")}), choice=INT64, weights="transposed"),
    Shard(portable("fp16-fp8_x-given_ids", dtype=FP16, sizes=(9, 136, 56), router=Router(3, score="sqrt_softplus"),
                   inputs=("x_scale", "expert_ids"), options=HIGH), rows="stepped"),
    Shard(portable("fp8-input_major-ungated", "fp8_block", sizes=(4, 512, 512),
                   experts={"layout": "up", "activation": "gelu_tanh", "weight_on": "input"}),
          choice=UINT32, weights="transposed"),
    Shard(portable("mxfp4-32-invariant", "mxfp4", sizes=(3, 160, 96), options={"batch_invariant": True},
                   experts={"layout": "up", "activation": "relu2"}), step=32, choice=INT32, rows="odd"),
]
# fmt: on


@dataclass(frozen=True)
class Draw:
    tokens: int
    hidden: int
    intermediate: int
    skew: int  # how much the tokens agree about the best experts
    strays: bool  # whether given ids may name no expert
    gap: int
    seed: int


@st.composite
def draws(draw, shard, most_tokens=2500, most_steps=8, least_tokens=1):
    bands = [
        (max(low, least_tokens), min(high, most_tokens)) for low, high in ((1, 4), (5, 40), (41, 400), (401, 2500))
    ]
    tokens = draw(st.one_of([st.integers(low, high) for low, high in bands if low <= high]))
    _, hidden, intermediate = shard.case.sizes
    if tokens > STREAMED:
        hidden += shard.step * draw(st.sampled_from([0, min(5, most_steps)]))  # the last kernel is specialised on it
        intermediate += shard.step * draw(st.integers(0, most_steps))
    rest = st.sampled_from([0, 1, 4]), st.booleans(), st.integers(0, 2), st.integers(0, 2**20)
    return Draw(tokens, hidden, intermediate, *map(draw, rest))


@st.composite
def shards(draw, exact=False):
    """Any combination of features, for the backend that compiles nothing. If `exact`, x is fp32."""

    def any_of(*values):
        return draw(st.sampled_from(values))

    format, groups, size = any_of(*FORMATS), any_of(1, 2, 3), draw(st.integers(2, 7))
    total, kept = groups * size, draw(st.integers(1, groups))
    router = Router(
        draw(st.integers(1, kept * size)),
        score=any_of("softmax", "sigmoid", "sqrt_softplus"),
        renormalize=any_of(True, False),
        scale=any_of(1.0, 2.5),
        num_groups=groups,
        top_groups=kept,
        group_score=any_of("top2", "max"),
    )
    layout, clamped = any_of("gate_up", "up_gate", "interleaved", "pair", "up"), Activation(limit=1, clamp="after")
    experts = {
        "layout": layout,
        "activation": any_of(
            "silu", "gelu", "gelu_tanh", "relu", "relu2", *(() if layout == "up" else ("gpt_oss", clamped))
        ),
        "weight_on": any_of("output", "intermediate", "input"),
        "bias": any_of(False, True),
    }
    placement, shared = any_of(None, "range", "map"), any_of(None, {"size": 32})
    choice = any_of(FP32, BF16, FP16, INT32, INT64, UINT32)
    optional = ["x_scale"] * (not exact) + ["shared_scale"] * bool(shared)
    optional += ["choice_bias", "expert_scale", "expert_ids"] * choice.is_floating_point
    step = 32 if has_packed_form(format) else 1
    sizes = draw(st.integers(1, total)) if placement else total, *(step * any_of(*range(32 // step, 200 // step)),) * 2
    inputs = tuple(name for name in optional if any_of(False, True))
    dtype, options = FP32 if exact else any_of(BF16, FP16, FP32), {**HIGH, "out_dtype": FP32}
    case = Case("drawn", format, dtype, sizes, router, experts, shared, placement, inputs, options)
    return Shard(case, step, total, choice, *(any_of("aligned", "odd", "stepped", "transposed") for _ in range(3)))


def for_all(strategy, count, name, check):
    """Seeded by `name`. Failures are not shrunk, which could take minutes: they print their draw, which is small."""
    options = {"database": None, "deadline": None, "phases": [Phase.generate], "report_multiple_bugs": False}

    @seed(name)
    @settings(max_examples=count, suppress_health_check=list(HealthCheck), **options)
    @given(strategy)
    def holds(drawn):
        check(drawn)

    holds()


def near_ties(logits, router, bias):
    """The tokens whose choice fp32 and fp64 may not agree on. Plain logits are ranked exactly, so have none."""
    if bias is None and router.num_groups == 1:
        return torch.zeros(len(logits), dtype=torch.bool)
    every = torch.arange(logits.shape[1]).expand_as(logits)
    scores = reference.route(logits, Router(1, score=router.score, renormalize=False), expert_ids=every).weights
    groups = (scores if bias is None else scores + bias).unflatten(1, (router.num_groups, -1))
    merits = groups.topk(2 if router.group_score == "top2" else 1).values.sum(2)
    candidates = groups.take_along_dim(merits.topk(router.top_groups).indices[..., None], 1).flatten(1)

    def is_close(values, count):
        ranked = values.sort(descending=True).values
        return (ranked[:, count - 1 : count + 1].diff() > -NEAR_TIE).any(1)

    return is_close(merits, router.top_groups) | is_close(candidates, router.top_k)


class Trial:
    """A draw's tensors. Those that are small are made on the CPU, so that "meta" can stand in for a GPU."""

    def __init__(self, shard, draw, device, rank=0):
        self.shard, self.draw, self.device, self.case, self.rank = shard, draw, device, shard.case, rank
        self.generator = torch.Generator().manual_seed(draw.seed)
        self.experts, held = self._experts()
        self.x, self.tensors = self._rows()
        self.routing = self._routing(held)

    def arguments(self, backend):
        """The operation, its arguments and its options."""
        case, draw = self.case, self.draw
        experts = pack(self.experts) if backend in GLUON else self.experts
        dtype = case.options.get("out_dtype", case.dtype)
        out = laid_out(self.x.new_full(self.x.shape, torch.nan, dtype=dtype), self.shard.rows, draw.gap)
        operation = turnout.moe if len(self.routing) == 2 else turnout.apply_experts
        return operation, (self.x, *self.routing, experts), {**self.tensors, **case.options, "out": out}

    def check(self, backends):
        """Returns the worst row's share of the limit."""
        expected, limit, worst = self._expected(), self._limit(), 0
        for backend in backends:
            operation, args, options = self.arguments(backend)
            actual = operation(*args, **options, backend=backend)
            worst = max(worst, float(testing.row_errors(actual, expected).max()))
            assert worst <= limit, f"{backend}: a row is off by {worst:.2%}, which is over {limit:.0%}"
        return worst / limit

    def check_step(self, backends):
        """A clamp's slope jumps, and among many values some would round across it. So here it is out of reach."""
        if (activation := self.experts.activation).limit is not None:
            self.experts = replace(self.experts, activation=replace(activation, limit=1e4))
        given, router = self.routing[0], self.case.router
        leaves = {"weights": given.weights} if isinstance(given, Routing) else {"logits": given}
        if router.renormalize and router.top_k == 1:  # the weight is a constant, and its gradient rounding error alone
            leaves.pop("logits", None)
        leaves |= {name: self.tensors[name] for name in ("expert_scale", "shared_scale") if name in self.tensors}
        leaves = self._leaves(leaves, parameters_of(self.experts))
        expected = self._expected()
        find, wanted = self._gradients(expected, leaves)
        for backend in backends:
            operation, args, options = self.arguments(backend)
            options |= {"batch_invariant": False} if self.rank else {}
            actual = operation(*args, **options, backend=backend)
            testing.assert_rows_close(actual.detach(), expected.detach(), limit=self._limit())
            assert_gradients_close(find(actual), wanted)

    def check_product(self, backends):
        """`grouped_mm` and its gradients, on the layer's first weight. The draw's `gap` says how routes are given."""
        weight, given, precision = projections(self.experts)[0], self.routing[0], self._precision()
        if not isinstance(given, Routing):
            given = reference.route(*self.routing)
        ids, weights = given.expert_ids, given.weights.float()
        if self.draw.gap == 0:  # the rows count as sorted, and the last few as no expert's
            ends = torch.randint(len(ids) + 1, weight.shape[:1], generator=self.generator).sort().values
            routes, weights = {"ends": self._small(ends.int())}, weights[:, 0]
        else:
            routes = {"routes": ids}
        options = {"route_weights": weights, "x_scale": self.tensors.get("x_scale")}
        leaves = self._leaves({"weights": weights}, parameters(weight, "weight"))
        expected = reference.grouped_mm(self.x, weight, **routes, **options)
        find, wanted = self._gradients(expected, leaves)
        for backend in backends:
            if self.draw.gap == 2:
                routes = {"routes": turnout.plan(ids, weight.shape[0], backend=backend)}
            taken = pack(weight) if backend in GLUON else weight
            actual = turnout.grouped_mm(self.x, taken, **routes, **options, precision=precision, backend=backend)
            testing.assert_rows_close(actual.detach(), expected.detach(), limit=self._limit())
            assert_gradients_close(find(actual), wanted)

    def _expected(self):
        oracle = reference.moe if len(self.routing) == 2 else reference.apply_experts
        return oracle(self.x, *self.routing, self.experts, **self.tensors)

    def _precision(self):
        return self.case.options.get("precision", "fast")

    def _limit(self):
        return testing.error_limit(self.experts, precision=self._precision())

    def _leaves(self, tensors, weights):
        tensors |= {} if "x_scale" in self.tensors else {"x": self.x}
        return {name: tensor.requires_grad_() for name, tensor in tensors.items()} | weights

    def _gradients(self, expected, leaves):
        """A function that finds a result's, and the oracle's.

        The loss is a squared distance. With noise alone upstream, sums over tokens could cancel to rounding error.
        """
        target = testing.random_rows(*expected.shape, device=self.device, seed=self.draw.seed + 1)
        upstream = (expected.detach() - target).bfloat16()

        def find(out):
            return gradients(out, leaves, laid_out(upstream.to(out.dtype), self.shard.rows, self.draw.gap))

        return find, find(expected + _zero_from(leaves))

    def _normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def _small(self, tensor):
        return laid_out(tensor.to(self.device), self.shard.others, self.draw.gap)

    def _experts(self):
        case, draw, total = self.case, self.draw, self.shard.total
        held = torch.arange(count := case.sizes[0])
        options = {"dtype": case.dtype, "device": self.device, "seed": draw.seed}
        if case.shared is not None:
            options["shared"] = testing.random_experts(1, draw.hidden, case.shared["size"], **options)
        if case.placement == "range":
            held += (offset := draw.seed % (total - count + 1))
            options["placement"] = Placement(total=total, offset=offset)
        elif case.placement == "map":
            local = torch.randperm(total, generator=self.generator)
            held = (local < count).nonzero()[:, 0]
            options["placement"] = Placement(map=self._small(local.where(local < count, -1)))
        sizes = count, draw.hidden, draw.intermediate
        experts = testing.random_experts(*sizes, format=case.format, **options, **case.experts)
        experts = adapted(experts, self.rank) if self.rank else experts
        return with_tensors(experts, lambda data: laid_out(data, self.shard.weights, draw.gap), self._small), held

    def _rows(self):
        case, draw, tensors = self.case, self.draw, {}
        options = {"device": self.device, "seed": draw.seed}
        if "x_scale" in case.inputs:
            x, scale = testing.random_fp8_rows(draw.tokens, draw.hidden, **options)
            tensors["x_scale"] = self._small(scale)
        else:
            x = testing.random_rows(draw.tokens, draw.hidden, dtype=case.dtype, **options) * case.gain
        if "shared_scale" in case.inputs:
            tensors["shared_scale"] = self._small(self._normal(draw.tokens).sigmoid())
        return laid_out(x, self.shard.rows, draw.gap), tensors

    def _routing(self, held):
        """Either a `Routing` alone, or logits and a router. The experts held here are favoured."""
        case, draw, dtype, total = self.case, self.draw, self.shard.choice, self.experts.total_experts
        leaning = draw.skew * torch.rand(total, generator=self.generator)
        leaning[held] += 1
        ids = torch.multinomial(leaning.softmax(0), draw.tokens * case.router.top_k, True, generator=self.generator)
        ids = ids.view(draw.tokens, -1)  # a token may name an expert twice
        if draw.strays:
            strays = torch.tensor([-1, total, 2**31 - 1, -(2**31), 2**32 if dtype == INT64 else -2])
            ids = ids.where(self._normal(*ids.shape) < 1, strays[ids % len(strays)])
        if not dtype.is_floating_point:
            return (Routing(self._small(ids.to(dtype)), self._small(self._normal(*ids.shape).abs() + 0.1)),)

        given = {
            "choice_bias": 0.1 * self._normal(total),
            "expert_scale": self._normal(total).abs() + 0.5,
            "expert_ids": ids,
        }
        given = {name: tensor for name, tensor in given.items() if name in case.inputs}
        self.tensors |= {name: self._small(tensor) for name, tensor in given.items()}
        logits, unsettled = torch.empty(draw.tokens, total, dtype=dtype), torch.ones(draw.tokens, dtype=torch.bool)
        while unsettled.any():
            logits[unsettled] = (self._normal(int(unsettled.sum()), total) + leaning - leaning.mean()).to(dtype)
            unsettled = near_ties(logits, case.router, given.get("choice_bias"))
        return self._small(logits), case.router


def _zero_from(leaves):
    """The oracle's graph lacks the weights if no route has an expert here."""
    return sum(leaf.double().sum() * 0 for leaf in leaves.values())


def kernel_backends(shard, gluon):
    return "triton", *(name for name in gluon if name not in shard.case.declined_by)
