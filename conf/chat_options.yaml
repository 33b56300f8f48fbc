# How conversations are read and rendered. data=chat, preference and stream have these keys under `data`.
keys: null                   # columns with unusual names, such as +data.keys.prompt=query or +data.keys.chosen=better
roles: null                  # roles with unusual names, such as +data.roles.customer=user
on_unrendered: refuse        # where the chat template leaves data out; warn trains on the rest; error: a bad record
special_tokens: auto         # in the data they are text, unless a record is templated; text or keep: in every record
template_date: "2025-01-01"  # today's date, for templates that print it
template_options: null       # more variables for the template
