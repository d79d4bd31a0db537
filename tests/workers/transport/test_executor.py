from ...support import python


def test_a_process_pool_returns_a_scripts_classes_and_fails_at_the_right_element():
    python("""
        import dataclasses, multiprocessing, threading, pytest
        from concurrent.futures import ProcessPoolExecutor

        @dataclasses.dataclass
        class Doc:
            number: int

        class Rotten(Exception):
            pass

        def load(doc):
            assert isinstance(doc, Doc)
            if doc.number == 500:
                raise Rotten
            return threading.Lock() if doc.number == 700 else Doc(doc.number)

        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            docs = iter(its.range(999).map(Doc).map(load, workers=1, executor=pool))
            for start, stop, error in (0, 500, Rotten), (501, 700, TypeError):
                assert all(next(docs) == Doc(number) for number in range(start, stop))
                with pytest.raises(error):
                    next(docs)
                docs.skip(1)
    """)
