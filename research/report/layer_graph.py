"""A run's layers as a graph for TensorBoard."""

from collections.abc import Mapping, Sequence

from tensorboard.compat.proto.graph_pb2 import GraphDef

from research.store.runs import Run


def layer_graph(run: Run, shapes: Mapping[str, Sequence[int]]) -> GraphDef:
    """Of a user's model only the order of its layers is known, which dotted edges stand for."""
    graph, model, taken = GraphDef(), run.config.model, set()
    graph.versions.producer = 22

    def add(name: str, op: str, *inputs: str, shape: Sequence[int] = ()) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        node = graph.node.add(name=name, op=op, input=inputs)
        if shape:
            dims = node.attr["_output_shapes"].list.shape.add().dim
            for size in shape:
                dims.add(size=size)
        return name

    owned: dict[str | None, list[str]] = {layer: [] for layer in (*run.layers, None)}
    for name, shape in shapes.items():
        owners = (layer for layer in run.layers if f"{name}/".startswith(f"{layer}/"))
        owned[max(owners, key=len, default=None)].append(add(name, "Parameter", shape=shape))

    last = add("input", "Input", shape=(-1, *run.data.input_shape) if run.data.input_shape else ())
    for layer in run.layers:
        if model.name:
            last = add(f"{layer}/layer", "Layer", *owned[layer], f"^{last}")
            continue
        last = add(f"{layer}/affine", "Affine", last, *owned[layer])
        if layer != run.layers[-1]:
            if model.norm != "none":
                last = add(f"{layer}/norm", model.norm, last)
            last = add(f"{layer}/{model.activation}", model.activation, last)
    if model.name:
        add("loss", "Loss", *owned[None], f"^{last}")
    else:
        add("loss", run.config.train.loss, last)
    return graph
