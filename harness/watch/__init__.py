"""Records every collective, and judges the records.

On each rank, with torch: `tap` intercepts calls, and `recorder`, `lazy`, `warm` and `delays` listen.
In the supervisor, without torch: `ledger` pairs the records up, `verdict` judges and `report` words it.
"""
