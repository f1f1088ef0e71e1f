"""What the tests share: tiny models, reference results, the in-process engine, and servers."""
