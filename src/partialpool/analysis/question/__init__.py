"""Every answer and picture is a question, and this package alone decides what one means.

    rows -> their groups -> a quantity on a scale -> weigh and sum by -> summarise

| step | decides | file |
| --- | --- | --- |
| rows | given or fitted; how much each counts | `rows` |
| | where other covariates are held | `held`, and `curves` along one of them |
| groups | what an unseen label is | `unseen` |
| | a typical group, or the average over all | `population`, with `spread` |
| quantity | what an exposure or offset means; the unit's name | `quantity`, with `scale` |
| summarise | each row, or sums of rows | `each_row`, `sums` |
"""
