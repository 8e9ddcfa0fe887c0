from tegula.cli import main

raise SystemExit(main())
