import dataclasses
import json

import pytest

from research.config import RunConfig
from research.errors import InputError
from research.launching.studies import Overrides, built_in, open_studies
from research.registry import check_names


@pytest.mark.parametrize(
    ("text", "path", "value"),
    [
        ("train.steps=1e3", "train.steps", 1000),
        ("train.steps = 10_000", "train.steps", 10_000),
        ("learning_rate=1", "optimizer.learning_rate", 1.0),
        ("model.hidden=64,32", "model.hidden", (64, 32)),
        ("model.hidden=[64]", "model.hidden", (64,)),
        ("model.hidden=64", "model.hidden", (64,)),
        ("model.hidden=", "model.hidden", ()),
        ("model.conv=vgg16", "model.conv", "vgg16"),
        ("model.conv=[[8,8],16]", "model.conv", ((8, 8), 16)),
        ("model.norm=none", "model.norm", "none"),
        ("model.norm='batch'", "model.norm", "batch"),
        ("train.batch_size=None", "train.batch_size", None),
        ("model.bias=false", "model.bias", False),
        ("probes.drift=0", "probes", {}),
        ("model.layer_init.layer_2=zeros", "model.layer_init", {"layer_2": "zeros"}),
        ("model.options.gain=1.0", "model.options.gain", 1.0),
        ("model.options.depth=2", "model.options.depth", 2),
        ("model.options.version='1.10'", "model.options.version", "1.10"),
        ("model.options.kind=post", "model.options.kind", "post"),
        ("model.options.cap=None", "model.options.cap", None),
        ("model.options.sizes=[1,2.0]", "model.options.sizes", (1, 2.0)),
    ],
)
def test_values_as_people_type_them(text, path, value):
    (config,) = Overrides.parse([text], []).apply([RunConfig()])
    assert repr(config.get(path)) == repr(value)
    assert RunConfig.from_dict(json.loads(json.dumps(dataclasses.asdict(config)))) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model.activaton=relu", "Did you mean 'model.activation'"),
        ("model.activation=ReLU", "Did you mean 'relu'"),
        ("model.conv=vgg12", "Unknown model.conv"),
        ("probes.drif=5", "Did you mean 'drift'"),
        ("learning_rate={[1]}", "finite number"),
        ("model.options.table={1: 2}", "a number, a name"),
        ("name=adam", "data.name or model.name or optimizer.name"),
        ("optimizer.learning_rate=-0.1", "must be 0 or more"),
        ("optimizer.learning_rate=0,1", "finite number"),
        ("optimizer.learning_rate=nan", "finite number"),
        ("train.steps=2.5", "whole number"),
        ("model.hidden=a,b", "whole number"),
        ("model.hidden=0", "positive"),
        ("seed", "path=value"),
    ],
)
def test_bad_values_are_explained(text, message):
    with pytest.raises(InputError, match=message):
        check_names(*Overrides.parse([text], []).apply([RunConfig()]))


@pytest.mark.parametrize("value", [1.0, 1, True, "1.10", "None", "true", None, (1, "2")], ids=repr)
def test_an_option_from_python_stays_as_given(value):
    config = RunConfig().set({"model.options.x": value})
    stored = RunConfig.from_dict(json.loads(json.dumps(dataclasses.asdict(config))))
    assert repr(config.model.options["x"]) == repr(stored.model.options["x"]) == repr(value)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("activation=[relu,tanh]", ["relu", "tanh"]),
        ("activation=['relu', 'tanh']", ["relu", "tanh"]),
        ("activation='relu,tanh'", ["relu", "tanh"]),
        ("activation={relu,tanh}", ["relu", "tanh"]),
        ("learning_rate=(0.1, 1e-2)", [0.1, 0.01]),
        ("hidden=[[4],[4,4]]", [(4,), (4, 4)]),
        ("hidden=[4,4]", [(4, 4)]),
        ("model.conv=[vgg11,vgg16]", ["vgg11", "vgg16"]),
        ("model.options.depth=[1,2]", [1, 2]),
        ("model.options.version='1.10','1.1'", ["1.10", "1.1"]),
    ],
)
def test_sweeps_as_people_type_them(text, values):
    runs = Overrides.parse([], [text]).apply([RunConfig()])
    assert [run.get(text.partition("=")[0]) for run in runs] == values


def test_a_sweep_replaces_the_studys_axis_and_keeps_the_others():
    study = [RunConfig().set(seed=s, norm=n) for s in range(3) for n in ("none", "batch")]
    runs = Overrides.parse([], ["seed=7,8,7", "hidden=[4,4],[8]"]).apply(study)
    assert [(run.model.norm, run.seed, run.model.hidden) for run in runs] == [
        (norm, seed, hidden)
        for norm in ("none", "batch")
        for seed in (7, 8)
        for hidden in ((4, 4), (8,))
    ]


def test_arms_that_differ_only_in_their_probes_merge():
    study = open_studies("batchnorm_vgg")[0].runs("small")
    runs = Overrides.parse([], ["model.norm=none,batch"]).apply(study)
    assert len(runs) == 10 and all("drift" in run.probes for run in runs)


def test_an_endless_sweep_is_refused():
    values = ",".join(map(str, range(1, 100)))
    overrides = Overrides.parse([], [f"{path}={values}" for path in ("seed", "steps", "width")])
    with pytest.raises(InputError, match="970,299 runs"):
        overrides.apply([RunConfig()])


@pytest.mark.parametrize("scale", ["quick", "small", "paper"])
@pytest.mark.parametrize("name", sorted(built_in().keys() - {"tour"}))
def test_every_study_names_parts_that_exist(name, scale):
    runs = open_studies(name)[0].runs(scale)
    for run in runs:
        check_names(run)
    assert scale != "quick" or {run.data.name for run in runs} <= {"mnist_5k", "xor", "linear"}
