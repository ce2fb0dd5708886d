"""The base of Keras's models."""

from keras.src.trainers.trainer import BaseTrainer


class Trainer(BaseTrainer):
    pass
