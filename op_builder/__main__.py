from op_builder.cli import main

raise SystemExit(main())
