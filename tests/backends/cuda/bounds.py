"""Makes Triton's interpreter fail on an access outside a kernel's arguments, which on a GPU may end the process."""


def install(monkeypatch):
    """Returns a list that gets the first and last address of every access."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    def run(kernel, *arguments, **options):
        storages = (each.untyped_storage() for each in arguments if hasattr(each, "untyped_storage"))
        allowed[:] = [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]
        return plain_run(kernel, *arguments, **options)

    def checked(access, mask_place):
        def check(builder, pointers, *others):
            if (addresses := pointers.data[others[mask_place].data]).size:
                first, last = int(addresses.min()), int(addresses.max())
                assert any(first in each and last in each for each in allowed), "an access is out of bounds"
                accesses.append((first, last))
            return access(builder, pointers, *others)

        return check

    allowed, accesses, plain_run = [], [], InterpretedFunction.run
    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked(InterpreterBuilder.create_masked_load, 0))
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked(InterpreterBuilder.create_masked_store, 1))
    return accesses
