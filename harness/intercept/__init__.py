"""The one `tap` on c10d, and the ordered `chain` of interceptors that it feeds."""
