"""What the argument binder needs to place another library's array."""

from tegula.cuda.arrays import device_of_pointer

__all__ = ["device_of_pointer"]
