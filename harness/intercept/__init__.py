"""The one `tap` on c10d, and the ordered `chain` of interceptors that it feeds."""

warm_blocks = 0  # open blocks of `expect_warm_groups`; ranks launched inside one get their own
