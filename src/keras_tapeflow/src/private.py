"""A model's `fit` under `tf.privacy.make_private`."""

import math
from collections.abc import Iterable, MutableMapping, Sequence

import numpy as np
from keras.src import tree
from keras.src.callbacks import CallbackList
from keras.src.layers.normalization.batch_normalization import BatchNormalization
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.data_adapter_utils import unpack_x_y_sample_weight

import tapeflow as tf
from keras_tapeflow.src.batches import Batch, Epochs
from keras_tapeflow.src.steps import Steps
from tapeflow._src.state.foreign import note_made, note_used, own
from tapeflow.privacy.accounting import Accountant
from tapeflow.privacy.training import Policy, PrivateTrainer, Run


class Ledger(KerasSaveable):
    """A model's policy, and the steps that its weights have spent, which Keras's files save.

    Every model has one, since a file may be loaded before the model is made private.
    """

    policy: Policy | None = None
    accountant: Accountant | None = None

    def include(self, history: Iterable[Sequence[float]]) -> None:
        """Adds the steps that the accountant lacks. Going back to older weights refunds nothing."""
        self.accountant = accountant = self.accountant or Accountant()
        known = {(noise, rate): steps for noise, rate, steps in accountant.history}
        for noise, rate, steps in history:
            accountant.step(noise, rate, max(0, int(steps) - known.get((noise, rate), 0)))

    def _obj_type(self) -> str:
        return "Operation"  # The plainest of the kinds that Keras knows.

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        if self.accountant:
            store["history"] = np.array(self.accountant.history, np.float64).reshape(-1, 3)

    def load_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        if "history" in list(store.keys()):
            self.include(np.asarray(store["history"]).tolist())


def _refuse_data_that_cannot_be_sampled(data: Epochs) -> None:
    if not isinstance(data.data_adapter, ArrayDataAdapter):
        raise TypeError(
            "a private fit needs its data as arrays, from which it draws Poisson samples; with the"
            " batches of a dataset or a generator, its epsilon would be false"
        )
    if not data.data_adapter._num_samples:
        raise ValueError("`fit` was given no examples")


def _refuse_model_that_mixes_examples(model: Steps) -> None:
    if type(model).train_step is not Steps.train_step:
        raise TypeError(
            "a private fit cannot run the model's own train_step; override compute_loss"
        )
    for layer in model._flatten_layers():
        if isinstance(layer, BatchNormalization) and layer.trainable:
            raise ValueError(
                f"the layer {layer.name!r} mixes the examples of a batch, which a private fit"
                " cannot do; set its `trainable` to False, or use GroupNormalization"
            )


def _refuse_uncounted_steps(model: Steps, policy: Policy) -> None:
    taken, counted = int(model.optimizer.iterations), policy.accountant.steps
    if taken > counted:
        raise ValueError(
            f"the optimizer has taken {taken} steps, but the accountant knows of {counted}. If"
            " those steps were private, pass their accountant to make_private. If they were on"
            " public data, compile with a new optimizer"
        )


class PrivateFit:
    """The epochs of one call of `fit`."""

    def __init__(self, model: Steps, policy: Policy, data: Epochs, epochs: int) -> None:
        _refuse_uncounted_steps(model, policy)
        adapter = data.data_adapter
        self.model, self.policy = model, policy
        self.examples_at = data.by_number()
        examples, batch_size = adapter._num_samples, adapter.batch_size
        steps = data.steps_per_epoch or math.ceil(examples / batch_size)
        self.run = Run(policy, examples, batch_size, steps, epochs)
        if not model.trainable_weights:
            raise ValueError("the model has no trainable weights")
        if policy.across_ranks:
            self._start_alike()
        self.step = self._step if model.run_eagerly else tf.function(self._step)

    def _start_alike(self) -> None:
        """Gives all ranks the first one's weights."""
        weights = [own(v) for v in self.model.weights]
        for weight, value in zip(weights, tf.distribute.broadcast(weights), strict=True):
            weight.assign(value)

    def _step(self, batch: Batch, mask: tf.Tensor) -> None:
        model, weights = self.model, self.model.trainable_weights

        def loss(_: object, example: list[tf.Tensor]) -> tf.Tensor:
            parts = iter(example)
            alone = tree.map_structure(lambda _: next(parts)[None], batch, none_is_leaf=False)
            x, y, sample_weight = unpack_x_y_sample_weight(alone)
            y_pred = model._forward(x, training=True)
            return model._compute_loss(x, y, y_pred, sample_weight, training=True)

        present: list[tf.Tensor] = []
        tree.map_structure(present.append, batch, none_is_leaf=False)
        gradients = self.run.gradient(loss, [own(w) for w in weights], present, mask)
        # An optimizer that scales losses divides by its factor again.
        model.optimizer.apply([model.optimizer.scale_loss(g) for g in gradients], weights)

    def epoch(self, epoch: int, listeners: CallbackList) -> dict[str, object]:
        listeners.on_epoch_begin(epoch)
        for number, (rows, mask) in enumerate(self.run.batches()):
            listeners.on_train_batch_begin(number)
            self.step(self.examples_at(rows), tf.constant(mask))
            listeners.on_train_batch_end(number, {})
            if self.model.stop_training:
                break
        return {"epsilon": self.policy.accountant.epsilon(self.policy.delta)}


class PrivateSteps(Steps, PrivateTrainer):
    """The part of a model that `make_private` talks to. Until then it does nothing."""

    _ledger: Ledger
    _accountant: Accountant | None = None  # Where `tf.train.Checkpoint` finds it.

    def __init__(self) -> None:
        super().__init__()
        self.__dict__.update(_ledger=Ledger())  # The layer cannot track attributes yet.

    def _follow_privacy_policy(self, policy: Policy) -> None:
        ledger = self._ledger
        known = [x.history for x in (ledger.accountant, policy.accountant) if x]
        ledger.policy = policy
        ledger.accountant = self._accountant = policy.accountant
        # A checkpoint that was restored earlier hands over its count now, before any is spent.
        note_made()
        note_used()
        for history in known:
            ledger.include(history)

    def _privacy_accountant(self) -> Accountant | None:
        return self._ledger.accountant

    def _refuse_if_private(self, error: type[Exception], reason: str) -> None:
        if self._ledger.policy:
            raise error(f"the model is private, and {reason}")

    def _prepare_if_private(self, data: Epochs) -> None:
        """Builds the model, so that a callback can load it, and refuses what would leak."""
        if self._ledger.policy:
            _refuse_data_that_cannot_be_sampled(data)
            self._symbolic_build(data_batch=data.by_number()(np.zeros(1, int)))
            _refuse_model_that_mixes_examples(self)

    def _private_fit(self, data: Epochs, epochs: int) -> PrivateFit | None:
        policy = self._ledger.policy
        return PrivateFit(self, policy, data, epochs) if policy else None
