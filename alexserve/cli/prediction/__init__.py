"""The parts of `alexserve predict`."""
