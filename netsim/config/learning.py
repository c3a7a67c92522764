"""The sections [data], [model], [training] and [evaluation]."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from netsim.config.base import CachePath, Choice, InputPath, Section, define_key
from netsim.core.plugins import is_plugin

DimensionSize = Annotated[int, Field(ge=1, le=1_000_000)]
ColumnName = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
EVENT_DATASETS = ("n-mnist", "shd")


class DataConfig(Section):
    """The data set and its partition among the devices."""

    dataset: Annotated[str, Choice.from_registry("data.dataset")] = define_key(
        "digits", "The data set. cifar10, mnist and fashion-mnist download on first use."
    )
    path: InputPath = define_key(
        None, "Directory of a parquet or images data set, or of a named data set's published files."
    )
    cache: CachePath = define_key(None, "Download directory. Unset: ~/.cache/netsim.")
    options: dict[str, Any] = define_key({}, "Keyword arguments for a data set plug-in.")
    resize_pixels: int | None = define_key(
        None,
        "Scale and crop the images of a parquet or images data set to a square of this size.",
        ge=1,
        le=1024,
    )
    time_axis: bool = define_key(
        False, "A sample's first axis is time: frame t is the input of time step t."
    )
    input_column: ColumnName | None = define_key(
        None, "Column, dict key or tuple index of the input. Unset: found by its type or name."
    )
    label_column: ColumnName | None = define_key(
        None, "Column, dict key or tuple index of the label. Unset: label, or a similar name."
    )
    device_column: ColumnName | None = define_key(
        None, "Column, dict key or tuple index that assigns samples to devices. For shd: speaker."
    )
    device_subset: bool = define_key(
        False, "If the data set has more devices than devices.count, use a random subset of them."
    )
    test_fraction: float | None = define_key(
        None, "Fraction of the samples held out for testing, if there is no test split.", gt=0, lt=1
    )
    validation_fraction: float | None = define_key(
        None,
        "Hold out this fraction of the training samples, and evaluate on it, not on the test set.",
        gt=0,
        lt=1,
    )
    partition: Annotated[str, Choice("iid", "dirichlet", "shards", "unequal")] = define_key(
        "iid", "How the training set is partitioned among the devices."
    )
    dirichlet_alpha: float = define_key(
        0.5,
        "dirichlet: the concentration α. A smaller value gives each device fewer labels.",
        ge=1e-6,
        le=1e6,
    )
    shards_per_device: int = define_key(
        2, "shards: label-sorted shards per device.", ge=1, le=10_000
    )
    size_sigma: float = define_key(
        1.0, "unequal: standard deviation of the logarithm of a partition's size.", ge=0, le=20
    )
    samples_per_device: int | None = define_key(
        None, "Mean partition size. Unset: the whole training set is used.", ge=1, le=10**7
    )
    shift_pixels: int = define_key(0, "Maximum random shift of training images.", ge=0, le=256)
    flip: bool = define_key(False, "Flip training images horizontally with probability 0.5.")
    input_shape: tuple[DimensionSize, ...] | None = define_key(
        None,
        "Without training, or for event lists: an input's shape, such as [3, 32, 32]. "
        "Unset: the data set's.",
        min_length=1,
        max_length=4,
    )
    classes: int | None = define_key(
        None, "Without training: the number of classes. Unset: the data set's.", ge=2, le=100_000
    )

    @model_validator(mode="after")
    def _validate_dataset_keys(self) -> Self:
        reads_directory = self.dataset in ("parquet", "images")
        if self.options and not is_plugin(self.dataset):
            raise ValueError(f"data.options requires a plug-in, but data.dataset is {self.dataset}")
        if self.resize_pixels and not reads_directory:
            raise ValueError("data.resize_pixels requires data.dataset = parquet or images")
        has_columns = self.dataset == "parquet" or is_plugin(self.dataset)
        for key in ("input_column", "label_column", "device_column", "time_axis"):
            is_implied = key == "time_axis" and self.dataset in EVENT_DATASETS
            is_speaker = (self.dataset, key, getattr(self, key)) == (
                "shd",
                "device_column",
                "speaker",
            )
            if getattr(self, key) and not (has_columns or is_implied or is_speaker):
                hint = ' For shd it must be "speaker".' * (key == "device_column")
                raise ValueError(f"data.{key} requires data.dataset = parquet or a plug-in.{hint}")
        if self.path and self.dataset == "digits":
            raise ValueError("data.path is set, but data.dataset is digits, which reads no files")
        return self


class ModelConfig(Section):
    """The neural network that the devices train."""

    name: Annotated[str, Choice.from_registry("model.name")] = define_key(
        "convnet", "The architecture."
    )
    options: dict[str, Any] = define_key(
        {}, "Keyword arguments for the model: norm, channels, hidden, stem, or a plug-in's."
    )
    initial: InputPath = define_key(
        None, "Saved state dict to start from. Unset: seeded random weights."
    )
    spiking: bool = define_key(True, "False selects the ANN baseline: the same layers, with ReLU.")
    time_steps: int = define_key(10, "Time steps per input.", ge=1, le=1000)
    encoding: Annotated[str, Choice("poisson", "signed-poisson", "direct", "signed-direct")] = (
        define_key("poisson", "Input encoding. The signed forms first map [0, 1] to [−1, 1].")
    )
    neuron: Annotated[str, Choice("lif", "if", "plif")] = define_key(
        "lif", "Neuron model. if has no leak, and plif learns each layer's, starting from leak."
    )
    leak: float = define_key(
        0.95, "Factor by which the membrane potential decays per time step.", ge=0, le=1
    )
    threshold: float = define_key(
        1.0, "Membrane potential above which a neuron spikes.", ge=1e-6, le=1e12
    )
    reset: float = define_key(0.0, "Membrane potential after a spike.", ge=-1e12)
    reset_gradient: bool = define_key(True, "False detaches the reset from the backward pass.")
    surrogate: Annotated[str, Choice("triangle", "superspike", "arctan")] = define_key(
        "triangle", "Surrogate gradient of the spike function."
    )
    surrogate_scale: float = define_key(
        1.0, "Height ξ of the surrogate gradient at the threshold.", gt=0, le=1e6
    )
    spike_rate: float = define_key(
        0.15,
        "Without training: the mean spikes per neuron and step, as in devices.spike_rate.",
        ge=0,
        le=1,
    )

    @model_validator(mode="after")
    def _validate_neuron(self) -> Self:
        if self.reset >= self.threshold:
            raise ValueError(
                f"model.reset ({self.reset:g}) must be below model.threshold ({self.threshold:g})"
            )
        if self.neuron == "plif" and not 0 < self.leak < 1:
            raise ValueError(
                f'model.leak is {self.leak:g}; model.neuron = "plif" needs 0 < leak < 1'
            )
        return self


class TrainingConfig(Section):
    """Local training."""

    enabled: bool = define_key(
        True, "False simulates only the network and the devices, without training."
    )
    algorithm: Annotated[str, Choice.from_registry("training.algorithm")] = define_key(
        "fedavg", "The client algorithm."
    )
    algorithm_options: dict[str, Any] = define_key(
        {}, "Keyword arguments for the client algorithm."
    )
    batch_size: int = define_key(32, "Samples per mini-batch.", ge=1, le=65_536)
    local_steps: int = define_key(5, "Optimizer steps per round.", ge=1, le=1_000_000)
    local_epochs: int | None = define_key(
        None, "Epochs over a device's partition per round. Replaces local_steps.", ge=1, le=10_000
    )
    optimizer: Annotated[str, Choice("sgd", "adam", "adamw")] = define_key(
        "sgd", "The local optimizer. Its state is reset every round."
    )
    learning_rate: float = define_key(
        0.1, "Local learning rate. Default for Adam and AdamW: 0.001.", gt=0, le=1e30
    )
    momentum: float = define_key(0.0, "SGD momentum. Its buffer is reset every round.", ge=0, lt=1)
    weight_decay: float = define_key(
        0.0, "The L2 penalty on all trainable parameters, or AdamW's decoupled decay.", ge=0, le=1e6
    )
    proximal_mu: float = define_key(
        0.0, "FedProx's μ, in the penalty μ/2 ‖w − w_global‖².", ge=0, le=1e6
    )
    schedule: Annotated[str, Choice("constant", "cosine", "linear", "exponential")] = define_key(
        "constant", "Learning rate schedule."
    )
    schedule_rounds: int = define_key(100, "The round at which the schedule ends.", ge=2)
    final_rate_fraction: float = define_key(
        0.01, "Learning rate from then on, as a fraction of learning_rate.", gt=0, le=1
    )
    warmup_rounds: int = define_key(0, "Rounds of linear learning rate warm-up.", ge=0)
    precision: Annotated[str, Choice("auto", "float32", "bfloat16")] = define_key(
        "auto",
        "Data type of activations on the host. auto: bfloat16 for large models, if the hardware "
        "supports it.",
    )
    device: Annotated[str, Choice("auto", "cpu", "cuda")] = define_key(
        "auto", "Torch device of the host. auto: CUDA if available."
    )
    kernels: Annotated[str, Choice("auto", "fused", "graphs", "plain")] = define_key(
        "auto",
        "Compiled kernels (fused), those in CUDA graphs with all data on the GPU (graphs), or "
        "Norse and torch (plain). auto: fused where supported.",
    )
    threads: Annotated[int | Literal["auto"], Choice("auto")] = define_key(
        "auto", "Host threads. auto: one for a small model, and all cores for a large one."
    )

    @model_validator(mode="after")
    def _set_adam_learning_rate(self) -> Self:
        if self.optimizer != "sgd" and "learning_rate" not in self.model_fields_set:
            object.__setattr__(self, "learning_rate", 0.001)
        return self

    @model_validator(mode="after")
    def _validate_threads(self) -> Self:
        if self.threads != "auto" and not 1 <= self.threads <= 1024:
            raise ValueError(f"training.threads must be auto or from 1 to 1024, not {self.threads}")
        return self


class EvaluationConfig(Section):
    """Evaluation of the global model on the test set, which takes no simulated time."""

    every_rounds: int = define_key(
        1, "Evaluation interval. The last round is always evaluated.", ge=1
    )
    max_samples: int | None = define_key(
        None, "Number of test samples. Unset: the whole test set.", ge=1
    )
