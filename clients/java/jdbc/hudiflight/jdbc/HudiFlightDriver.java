package hudiflight.jdbc;

import java.sql.Connection;
import java.sql.Driver;
import java.sql.DriverManager;
import java.sql.DriverPropertyInfo;
import java.sql.SQLException;
import java.sql.SQLFeatureNotSupportedException;
import java.util.Properties;
import java.util.logging.Logger;
import org.apache.arrow.driver.jdbc.ArrowFlightJdbcDriver;

/**
 * The JDBC driver for URLs that begin with {@code jdbc:hudi-flight://}.
 *
 * <p>It wraps Arrow's Flight SQL driver and takes the same options. That one sends nothing to a
 * server for transactions, the current schema and some metadata, so this one does those in SQL.
 */
public final class HudiFlightDriver implements Driver {
  private static final String PREFIX = "jdbc:hudi-flight://";
  private static final String ARROW_PREFIX = "jdbc:arrow-flight-sql://";

  static {
    try {
      DriverManager.registerDriver(new HudiFlightDriver());
    } catch (SQLException error) {
      throw new ExceptionInInitializerError(error);
    }
  }

  private final Driver arrow = new ArrowFlightJdbcDriver();

  @Override
  public Connection connect(String url, Properties given) throws SQLException {
    if (!acceptsURL(url)) {
      return null;
    }
    Properties options = new Properties();
    if (given != null) {
      given.stringPropertyNames().forEach(name -> options.put(name, given.getProperty(name)));
      options.putAll(given);
    }
    // Only with a catalog does Arrow's driver tell the server that a connection is closed.
    options.put("catalog", ConnectionWrapper.CATALOG);
    try {
      return new ConnectionWrapper(arrow.connect(toArrowUrl(url), options), url).proxy;
    } catch (SQLException | RuntimeException error) {
      throw Errors.translate(error);
    }
  }

  @Override
  public boolean acceptsURL(String url) {
    return url != null && url.startsWith(PREFIX);
  }

  @Override
  public DriverPropertyInfo[] getPropertyInfo(String url, Properties given) {
    return new DriverPropertyInfo[0];
  }

  @Override
  public int getMajorVersion() {
    return arrow.getMajorVersion();
  }

  @Override
  public int getMinorVersion() {
    return arrow.getMinorVersion();
  }

  @Override
  public boolean jdbcCompliant() {
    return false;
  }

  @Override
  public Logger getParentLogger() throws SQLFeatureNotSupportedException {
    return arrow.getParentLogger();
  }

  private static String toArrowUrl(String url) {
    return ARROW_PREFIX + url.substring(PREFIX.length());
  }
}
