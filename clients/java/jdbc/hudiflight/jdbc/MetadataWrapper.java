package hudiflight.jdbc;

import java.lang.reflect.Method;
import java.sql.DatabaseMetaData;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** A connection's metadata. What Arrow's driver leaves empty comes from information_schema. */
final class MetadataWrapper extends Wrapper<DatabaseMetaData> {
  private static final String TYPES =
      "SELECT type_name AS TYPE_NAME, data_type AS DATA_TYPE, column_size AS \"PRECISION\","
          + " literal_prefix AS LITERAL_PREFIX, literal_suffix AS LITERAL_SUFFIX,"
          + " array_to_string(create_params, ',') AS CREATE_PARAMS, nullable::SMALLINT AS NULLABLE,"
          + " case_sensitive AS CASE_SENSITIVE, searchable::SMALLINT AS SEARCHABLE,"
          + " unsigned_attribute AS UNSIGNED_ATTRIBUTE, fixed_prec_scale AS FIXED_PREC_SCALE,"
          + " auto_increment AS \"AUTO_INCREMENT\", local_type_name AS LOCAL_TYPE_NAME,"
          + " minimum_scale::SMALLINT AS MINIMUM_SCALE, maximum_scale::SMALLINT AS MAXIMUM_SCALE,"
          + " sql_data_type AS SQL_DATA_TYPE, datetime_subcode AS SQL_DATETIME_SUB,"
          + " num_prec_radix AS NUM_PREC_RADIX"
          + " FROM information_schema.type_info ORDER BY 2, 1";
  private static final String COMMENTS =
      "SELECT table_name, '', table_comment FROM information_schema.tables";
  private static final String DEFAULTS =
      "SELECT table_name, column_name, column_default FROM information_schema.columns";
  private static final Set<String> TEXT_GETTERS = Set.of("getString", "getNString", "getObject");

  private final ConnectionWrapper connection;

  MetadataWrapper(ConnectionWrapper connection) throws SQLException {
    super(DatabaseMetaData.class, connection.arrow.getMetaData());
    this.connection = connection;
  }

  @Override
  Object call(Method method, Object[] arguments) throws SQLException {
    switch (method.getName()) {
      case "getConnection":
        return connection.proxy;
      case "getURL":
        return connection.url;
      case "supportsTransactions": // the server tells Arrow's driver that there are none
        return true;
      case "getDefaultTransactionIsolation":
        return ConnectionWrapper.ISOLATION;
      case "supportsTransactionIsolationLevel":
        return arguments[0].equals(ConnectionWrapper.ISOLATION);
      case "getTypeInfo":
        Statement statement = connection.arrow.createStatement();
        statement.closeOnCompletion();
        return new ResultWrapper(statement.executeQuery(TYPES), null).proxy;
      case "getTables":
        return new Listing(forward(method, arguments), arguments[2], "REMARKS", COMMENTS).proxy;
      case "getColumns":
        return new Listing(forward(method, arguments), arguments[2], "COLUMN_DEF", DEFAULTS).proxy;
      default:
        return ResultWrapper.wrapIfRows(forward(method, arguments), null);
    }
  }

  /**
   * A list of tables or columns, with one field filled in by a query.
   *
   * <p>The query runs only if that field is read, because the server opens tables to answer it.
   */
  private final class Listing extends ResultWrapper {
    private final String field;
    /** Gives a table's name, a column's name or "", and the value. */
    private final String query;
    /** Whether to ask for a whole schema at once, and not for each table. */
    private final boolean isBroad;
    /** By schema, table and column. */
    private final Map<List<String>, String> values = new HashMap<>();
    /** Null if the value that was read last is Arrow's. */
    private Boolean wasNull;

    Listing(Object rows, Object tablePattern, String field, String query) {
      super((ResultSet) rows, null);
      this.field = field;
      this.query = query;
      this.isBroad = tablePattern == null || tablePattern.toString().contains("%");
    }

    @Override
    Object call(Method method, Object[] arguments) throws SQLException {
      if (method.getName().equals("wasNull") && wasNull != null) {
        return wasNull;
      }
      wasNull = null;
      if (!TEXT_GETTERS.contains(method.getName()) || !isField(arguments[0])) {
        return super.call(method, arguments);
      }
      String schema = arrow.getString("TABLE_SCHEM");
      String table = arrow.getString("TABLE_NAME");
      String column = query.equals(DEFAULTS) ? arrow.getString("COLUMN_NAME") : "";
      List<String> key = List.of(schema, table, column);
      if (!values.containsKey(key)) {
        load(schema, table);
      }
      wasNull = values.get(key) == null;
      return values.get(key);
    }

    private boolean isField(Object column) throws SQLException {
      return column instanceof String
          ? field.equalsIgnoreCase((String) column)
          : column.equals(arrow.findColumn(field));
    }

    private void load(String schema, String table) throws SQLException {
      String sql = query + " WHERE table_schema = ?" + (isBroad ? "" : " AND table_name = ?");
      try (PreparedStatement statement = connection.arrow.prepareStatement(sql)) {
        statement.setString(1, schema);
        if (!isBroad) {
          statement.setString(2, table);
        }
        try (ResultSet rows = statement.executeQuery()) {
          while (rows.next()) {
            values.put(List.of(schema, rows.getString(1), rows.getString(2)), rows.getString(3));
          }
        }
      }
    }
  }
}
