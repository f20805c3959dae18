"""Writes Keras networks as tf2onnx converts them. Needs requirements-keras.txt.

Usage: python keras_networks.py FOLDER
"""

import sys

import keras
import tensorflow as tf
import tf2onnx
from keras import layers


def unet(x):
    top = layers.ReLU()(layers.BatchNormalization()(layers.Conv3D(8, 3, padding="same")(x)))
    low = layers.Conv3D(16, 3, padding="same")(layers.MaxPooling3D()(top))
    low = layers.LeakyReLU()(layers.GroupNormalization(4)(low))
    ups = layers.Conv3DTranspose(8, 2, 2)(low), layers.UpSampling3D()(low)
    return layers.Conv3D(3, 1, activation="softmax")(layers.Concatenate()([top, *ups]))


def image_unet(x):
    top = layers.SeparableConv2D(8, 3, padding="same", activation="swish")(x)
    low = layers.Conv2D(16, 3, 2, padding="same", activation="elu")(top)
    up = layers.UpSampling2D(interpolation="bilinear")(low)
    return layers.Conv2D(2, 1, activation="sigmoid")(layers.Concatenate()([top, up]))


def transformer(x):
    tokens = layers.Reshape((-1, 32))(layers.Conv3D(32, 4, 4)(x))
    normal = layers.LayerNormalization()(tokens)
    tokens = tokens + layers.MultiHeadAttention(4, 8)(normal, normal)
    hidden = layers.Dense(64, activation="gelu")(layers.LayerNormalization()(tokens))
    hidden = keras.ops.gelu(layers.Dense(64)(hidden), approximate=True)
    return layers.Dense(5)(layers.GlobalAveragePooling1D()(tokens + layers.Dense(32)(hidden)))


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    for build, sides in ((unet, (None,) * 3), (image_unet, (None,) * 2), (transformer, (16,) * 3)):
        x = keras.Input((*sides, 2))
        network = tf.function(keras.Model(x, build(x)))
        signature = [tf.TensorSpec(x.shape, name="input")]
        path = f"{sys.argv[1]}/{build.__name__}.onnx"
        tf2onnx.convert.from_function(network, signature, opset=17, output_path=path)
