"""The array libraries that tests run on."""

from dataclasses import dataclass

import numpy as np

from screenfit._backend.devices import CPU, Device, device_of, to_host


@dataclass(frozen=True)
class Backend:
    device: Device

    def __call__(self, array):
        """A NumPy array or list of numbers, on this backend and in the same memory order."""
        return self.device.put(np.asarray(array))

    def sparse(self, matrix):
        """A SciPy matrix as this backend's own sparse type, if it has one.

        Pass `device=backend.device` with it, so that the work runs on the backend either way.
        """
        if self.device.kernels != "cuda":
            return matrix
        import cupyx.scipy.sparse

        return getattr(cupyx.scipy.sparse, f"{matrix.format}_matrix")(matrix.astype(float))

    def host(self, array):
        """A result as a NumPy array, after checking that it came back on this backend."""
        assert device_of(array) == self.device
        return to_host(array)


def numpy_backend():
    return Backend(CPU)


def strict_backend():
    import array_api_strict as xp

    return Backend(device_of(xp.zeros(1, device=xp.Device("device1"))))
